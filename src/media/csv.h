#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace lockstep {

/// A text file as UTF-8 with "\n" line ends, whether it was saved as UTF-8, UTF-16 or
/// Windows-1252. A workbook, or any other binary file, is an `InputError`.
std::string read_text_file(const fs::path& file);

struct CsvRow {
  int64_t line = 0;
  std::vector<std::string> cells;  ///< Unquoted and trimmed, less the empty ones at the end.

  std::string_view cell(size_t column) const {
    return column < cells.size() ? std::string_view(cells[column]) : std::string_view();
  }
};

/// The rows that are not empty. A separator of ' ' is any run of spaces, and one of '\n' makes a
/// line one cell. A quote that is not closed at the end of a cell is ordinary text.
std::vector<CsvRow> parse_csv(std::string_view text, char separator);

}  // namespace lockstep
