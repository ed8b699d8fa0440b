#include <algorithm>

#include "core/text.h"
#include "store/pack/described_files.h"
#include "store/pack/file_column.h"
#include "store/table/spelling.h"
#include "store/table/table_layout.h"

namespace lockstep {
namespace {

// Whether the column has each of the rows' numbers once, from 0 or 1, but in another order.
bool is_shuffled_index(const FieldTable& records, size_t column) {
  std::vector<int64_t> numbers;
  for (int64_t row = 0; row < records.rows(); ++row) {
    const auto number = as_whole_number(records.cell(row, column));
    if (!number || *number > records.rows()) return false;
    numbers.push_back(*number);
  }
  if (std::ranges::is_sorted(numbers)) return false;
  std::ranges::sort(numbers);
  return std::ranges::adjacent_find(numbers) == numbers.end();
}

std::vector<int64_t> rows_by_position(const MetadataTable& table, const Source& source) {
  const FieldTable& records = table.records;
  if (!source.is_one_file || records.rows() != source.entries) {
    fail_input(
        "{} has {} rows for {} items. It can follow the rows of one array by position; otherwise "
        "give --name-key, with the column that names the rows",
        table.file.string(), format_count(records.rows()), format_count(source.entries));
  }
  for (size_t column = 0; column < records.columns().size(); ++column) {
    const std::string& title = records.columns()[column];
    const bool may_be_index = column == 0 || is_usual_title(title);
    if (!may_be_index || is_label_title(title) || !is_shuffled_index(records, column)) continue;
    fail_input(
        "{0} may follow the array's rows by position, or name them in its column {1}. For the "
        "second, give --name-key '{1}'; for the first, add a column that counts from 0 and give "
        "that",
        table.file.string(), title);
  }
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < records.rows(); ++row) rows.push_back(row);
  return rows;
}

std::vector<int64_t> rows_by_name(const MetadataTable& table, size_t column, const Source& source) {
  std::vector<std::string> names;
  for (int64_t entry = 0; entry < source.entries; ++entry) names.push_back(source.name_of(entry));
  const NameIndex index({names.begin(), names.end()});
  std::vector<int64_t> rows(source.entries, -1);
  for (int64_t row = 0; row < table.records.rows(); ++row) {
    const std::string_view written = table.records.cell(row, column);
    const int64_t entry = index.find(written).value_or(NameIndex::kAmbiguous);
    if (entry == NameIndex::kAmbiguous) {
      fail_input("{}: '{}' does not name one row; they are named from {} to {}", table.place(row),
                 written, names.front(), names.back());
    }
    if (rows[entry] >= 0) {
      fail_input("{}: {} has another row at {}; keep one", table.place(row), names[entry],
                 table.place(rows[entry]));
    }
    rows[entry] = row;
  }
  return rows;
}

}  // namespace

void describe_rows(const PackOptions& options, Source& source) {
  const MetadataTable table =
      read_metadata(options.metadata, options.columns, NameIndex({}), table_options(options));
  const std::vector<int64_t> rows =
      options.name_key.empty() ? rows_by_position(table, source)
                               : rows_by_name(table, keyed_column(table, options.name_key), source);
  for (const std::string& title : table.records.columns()) source.records.add_column(title);
  for (const int64_t row : rows) {
    source.left_out.push_back(row < 0);
    if (row < 0) {
      ++source.tallies["rows not in the table"];
      source.records.add_row();
    } else {
      source.records.add_row(table.records, row);
    }
  }
}

}  // namespace lockstep
