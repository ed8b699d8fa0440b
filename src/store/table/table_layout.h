#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/table/csv.h"
#include "store/table/table.h"

namespace lockstep {

/// A table's cells, with its separator and header found.
struct TableLayout {
  /// One column, read as names.
  struct Column {
    size_t number = 0;                          ///< Its position, from 0.
    std::vector<std::optional<int64_t>> items;  ///< Each row's item; none above `body`.
    size_t distinct = 0;                        ///< The number of items that it names.
  };

  fs::path file;
  char separator = ',';
  std::vector<CsvRow> rows;
  CsvRow header;                ///< The header, which has no cells if there is none.
  size_t body = 0;              ///< The first row below the header.
  std::vector<Column> columns;  ///< The columns; of a very wide table, only the first.

  Column match(size_t column, const NameIndex& index) const;

  /// Whether `key` is the column's title, in any letter case, or its number from 1.
  bool has_key(size_t column, std::string_view key) const;
  /// The title, or else the number from 1: what selects the column on the command line.
  std::string key_of(size_t column) const;
  bool is_titled_label(size_t column) const;
  bool is_titled_name(size_t column) const;
  bool is_titled_text(size_t column) const;
  /// Whether it is titled as pandas, R and spreadsheets title the rows' own numbers.
  bool is_titled_index(size_t column) const;
  /// Whether its numbers rise by one down the table, from 0 or 1.
  bool counts_rows(size_t column) const;
};

/// The separator is not guessed from the text's looks: each is tried, and the one under which a
/// column names the most items is taken.
TableLayout read_table_layout(const fs::path& file, const NameIndex& index,
                              const TableOptions& options);
TableLayout table_layout_of(const std::string& text, const NameIndex& index,
                            const TableOptions& options);

/// Whether the text has the extension of an item.
bool is_file_name(std::string_view text);
/// Whether it is a file's name, or differs from `known_name` only in its digits, as no title does.
bool looks_like_a_name(std::string_view text, std::string_view known_name);
bool is_label_title(std::string_view title);
/// Whether it is a usual title of a column of names or labels.
bool is_usual_title(std::string_view text);

}  // namespace lockstep
