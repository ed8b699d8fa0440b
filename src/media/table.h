#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "media/format.h"

/// Lists and tables that name items, as editors and spreadsheets save them: UTF-8, UTF-16 or
/// Windows-1252, any line ends, cells parted by commas, semicolons, tabs or bars, quoted or not,
/// with empty rows, and with titles or a header above. Errors are `InputError`s that name the file
/// and the line.
namespace lockstep {

/// Finds an item by the ways in which people write its name: in full, with backslashes, with
/// folders in front, or without its extension, its folders or its leading zeros. The names must
/// outlive it.
class NameIndex {
 public:
  /// Where a name without an extension fits several, one whose extension claims `kind` wins.
  explicit NameIndex(std::vector<std::string_view> names, MediaKind kind = MediaKind::kOther);

  const std::vector<std::string_view>& names() const { return names_; }
  static constexpr int64_t kAmbiguous = -1;
  /// The item's position in `names`, or `kAmbiguous` if `written` fits several.
  std::optional<int64_t> find(std::string_view written) const;

 private:
  std::optional<int64_t> find_ending(std::string_view written, bool whole) const;
  std::optional<int64_t> find_stem(std::string_view stem, std::string_view extension,
                                   bool whole) const;

  struct Stem {
    std::string_view text;  // The path less its extension.
    int64_t position;
  };
  std::vector<std::string_view> names_;
  MediaKind kind_;
  std::vector<Stem> stems_;        // Sorted as read backwards, so that equal endings are together.
  std::set<size_t> digit_counts_;  // Of the names that are numbers with leading zeros.
};

/// The items that a file lists, one a row, as sorted positions in `index`, each once. Other
/// columns are ignored. A row that names no item is an error, unless it is a title above the
/// first item.
std::vector<int64_t> read_name_list(const fs::path& file, const NameIndex& index);

/// The label of each item of `index`, or "" where the table gives none. `column` is a header's
/// name or a number from 1, and may be empty where only one column could hold the labels.
std::vector<std::string> read_label_table(const fs::path& file, const NameIndex& index,
                                          const std::string& column = "");

}  // namespace lockstep
