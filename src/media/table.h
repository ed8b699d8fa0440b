#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/files.h"

/// Lists and tables that name items, as editors and spreadsheets save them: UTF-8, UTF-16 or
/// Windows-1252, any line ends, cells parted by commas, semicolons, tabs or bars, quoted or not,
/// with empty rows, and with titles or a header above. Errors are `InputError`s that name the file
/// and the line.
namespace lockstep {

/// Finds an item by the ways in which people write its name: in full, with backslashes, with
/// folders in front, without its extension or without its folders. The names must outlive it.
class NameIndex {
 public:
  explicit NameIndex(std::vector<std::string_view> names);

  const std::vector<std::string_view>& names() const { return names_; }
  static constexpr int64_t kAmbiguous = -1;
  /// The item's position in `names`, or `kAmbiguous` if `written` fits several.
  std::optional<int64_t> find(std::string_view written) const;

 private:
  std::vector<std::string_view> names_;
  std::unordered_map<std::string_view, int64_t> full_;
  std::unordered_map<std::string_view, int64_t> shortened_;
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
