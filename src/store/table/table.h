#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "store/table/name_index.h"
#include "store/table/text_file.h"

/// Lists and tables that name items, as editors, spreadsheets, pandas and R save them: with any
/// line ends, cells parted by commas, semicolons, tabs, bars or spaces, quoted or not, with empty
/// rows, a row index, and titles or a header above. docs/packing.md states the rules. Errors are
/// `InputError`s that name the file and the line.
namespace lockstep {

struct TableOptions {
  TextEncoding encoding;
  // Each is a header's title or a number from 1, and may be empty where only one column fits.
  std::string name_key;
  std::string label_key;
  /// Whether the user can set these, which messages then advise. A list in a recipe has no options.
  bool from_command_line = false;
};

/// The items that a file lists, one a row, as positions in `index`: in the file's order, and each
/// once. Other columns are ignored. A row that names no item is an error, unless it is a title
/// above the first item.
std::vector<int64_t> read_ordered_name_list(const fs::path& file, const NameIndex& index,
                                            const TableOptions& options = {});
/// The items that a file lists, as sorted positions in `index`.
std::vector<int64_t> read_name_list(const fs::path& file, const NameIndex& index,
                                    const TableOptions& options = {});

struct TableLabel {
  std::string text;
  int64_t line = 0;  ///< 0 where the item has no row.
};

/// The label of each item of `index`, as it is written.
std::vector<TableLabel> read_label_table(const fs::path& file, const NameIndex& index,
                                         const TableOptions& options = {});

}  // namespace lockstep
