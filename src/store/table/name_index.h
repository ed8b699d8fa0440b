#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "media/format.h"

namespace lockstep {

/// Finds an item by the ways in which people write its name: in full, with backslashes, with
/// folders in front, or without its extension, its folders or its leading zeros; a number
/// also as a spreadsheet writes it; accents composed or, as on macOS, apart. The names must
/// outlive it.
class NameIndex {
 public:
  /// Where a name without an extension fits several, one whose extension claims `kind` wins.
  explicit NameIndex(std::vector<std::string_view> names, MediaKind kind = MediaKind::kOther);

  const std::vector<std::string_view>& names() const { return names_; }
  /// Whether the items are an array's rows, whose names are numbers from 0.
  bool numbers_rows() const { return numbers_rows_; }
  /// Returns false for a file such as notes.txt that merely lies among the items.
  bool may_be_item(int64_t position) const;

  static constexpr int64_t kAmbiguous = -1;
  /// The item's position in `names`, or `kAmbiguous` if `written` fits several.
  std::optional<int64_t> find(std::string_view written) const;
  /// Finds only an item's whole name, with or without its extension.
  std::optional<int64_t> find_whole(std::string_view written) const;

 private:
  void compose_accents();
  std::optional<int64_t> find_composed(std::string_view written) const;
  std::optional<int64_t> find_ending(std::string_view written, bool whole) const;
  std::optional<int64_t> find_stem(std::string_view stem, std::string_view extension,
                                   bool whole) const;

  struct Stem {
    std::string_view text;  // The path less its extension.
    int64_t position;
  };
  std::vector<std::string_view> names_;
  // The names in NFC, or none if all are so already. Copies of the index share the texts.
  std::vector<std::string_view> keys_;
  std::shared_ptr<std::deque<std::string>> composed_;
  MediaKind kind_;
  bool numbers_rows_ = false;
  std::vector<Stem> stems_;        // They are sorted backwards, to keep equal endings together.
  std::set<size_t> digit_counts_;  // The lengths of the numbers that have leading zeros.
};

/// Returns "b" for "a/b.wav" or "a\b.wav".
std::string_view base_of_name(std::string_view name);

}  // namespace lockstep
