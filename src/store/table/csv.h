#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct CsvRow {
  int64_t line = 0;
  std::vector<std::string> cells;  ///< The cells, unquoted and trimmed, less empty last ones.
  size_t width = 0;                ///< The number of cells, with those empty ones.
  bool starts_quoted = false;
  std::vector<size_t> quoted;  ///< The columns whose cells were in quotes, in order.

  std::string_view cell(size_t column) const {
    return column < cells.size() ? std::string_view(cells[column]) : std::string_view();
  }
};

/// Returns the non-empty rows. A separator of ' ' is any run of spaces, and one of '\n' makes a
/// line one cell. Quotes follow RFC 4180, and one that is not closed at the end of a cell is text.
///
/// Tables of sentences use tabs or bars so as to need no quoting. There a quote is text too, if as
/// a quote it would join cells of lines that are complete rows as they stand.
std::vector<CsvRow> parse_csv(std::string_view text, char separator);

enum class CsvQuotes : uint8_t {
  kTrimmed,  ///< Quotes are read as by `parse_csv`.
  kExact,    ///< The same, but a quoted cell keeps the spaces at its ends.
  kText,     ///< Every quote is text.
};

using CsvVisitor = std::function<void(CsvRow&)>;

/// Hands over the non-empty rows one at a time, so that a large table is never held as cells.
void for_each_csv_row(std::string_view text, char separator, CsvQuotes quotes,
                      const CsvVisitor& visit);

}  // namespace lockstep
