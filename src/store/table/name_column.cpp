#include "store/table/name_column.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>

#include "core/error.h"
#include "core/text.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

class NameColumnChoice {
 public:
  NameColumnChoice(const TableLayout& table, const NameIndex& index, const TableOptions& options,
                   TableUse use)
      : table_(table), index_(index), options_(options), use_(use) {}

  NameColumn choose() const {
    NameColumn names = options_.name_key.empty() ? by_rule() : by_key();
    for (size_t i = 0; i < table_.rows.size(); ++i) {
      if (names.items[i] != NameIndex::kAmbiguous) continue;
      fail_input("{}:{}: '{}' fits several items; write its folders and extension too", file(),
                 table_.rows[i].line, table_.rows[i].cell(names.number));
    }
    return names;
  }

 private:
  using Readings = std::vector<NameColumn>;

  std::string file() const { return table_.file.string(); }

  template <class Test>
  bool holds_mostly(size_t column, const Test& test) const {
    int64_t balance = 0;
    for (const CsvRow& row : table_.rows | std::views::drop(table_.body)) {
      if (!row.cell(column).empty()) balance += test(row.cell(column)) ? 1 : -1;
    }
    return balance > 0;
  }

  bool holds_numbers(size_t column) const {
    return holds_mostly(column, [](auto cell) { return !readings_as_number(cell).empty(); });
  }

  bool holds_file_names(size_t column) const {
    return holds_mostly(column, is_file_name) ||
           (table_.is_titled_name(column) && !holds_numbers(column));
  }

  NameColumn reading_of(TableLayout::Column column) const {
    NameColumn reading{std::move(column)};
    reading.holds_numbers = reading.distinct > 0 && holds_numbers(reading.number);
    if (reading.holds_numbers && use_ == TableUse::kLabels) count_from_one(reading);
    return reading;
  }

  // R, MATLAB and Kaggle number an array's N rows from 1 to N.
  void count_from_one(NameColumn& reading) const {
    const size_t count = index_.names().size();
    if (!index_.numbers_rows() || reading.distinct + 1 != count) return;
    std::vector<std::optional<int64_t>> items(table_.rows.size());
    std::set<int64_t> seen;
    for (size_t i = table_.body; i < table_.rows.size(); ++i) {
      const CsvRow& row = table_.rows[i];
      const auto number = row.width > 1 ? as_whole_number(row.cell(reading.number)) : std::nullopt;
      if (!number) continue;
      items[i] = index_.find(std::to_string(*number - 1));
      if (!items[i]) return;
      seen.insert(*items[i]);
    }
    if (seen.size() != count) return;
    reading.items = std::move(items);
    reading.distinct = count;
  }

  NameColumn by_key() const {
    size_t width = 0;
    for (const CsvRow& row : table_.rows) width = std::max(width, row.cells.size());
    std::vector<size_t> fitting;
    std::vector<std::string> keys;
    for (size_t column = 0; column < width; ++column) {
      if (table_.has_key(column, options_.name_key)) fitting.push_back(column);
      keys.push_back(table_.key_of(column));
    }
    if (fitting.size() != 1) {
      fail_input("{}: --name-key '{}' does not name one column; {}", file(), options_.name_key,
                 suggest(options_.name_key, keys));
    }
    NameColumn names = reading_of(table_.match(fitting[0], index_));
    if (names.distinct == 0) refuse_no_names("");
    return names;
  }

  NameColumn by_rule() const {
    Readings readings = possible_readings();
    const size_t most = std::ranges::max_element(readings, {}, &NameColumn::distinct)->distinct;
    std::erase_if(readings, [&](const auto& reading) { return 2 * reading.distinct <= most; });
    prefer(readings, [&](const auto& reading) { return !contradicts_itself(reading); });
    std::set<size_t> rivals;
    for (const NameColumn& reading : readings) rivals.insert(reading.number);

    prefer(readings, [](const auto& reading) { return !reading.holds_numbers; });
    if (readings[0].holds_numbers) {
      prefer(readings, [&](const auto& reading) { return table_.is_titled_name(reading.number); });
    }
    const auto differing = [&] {
      return std::ranges::find_if(
          readings, [&](const auto& reading) { return reading.items != readings[0].items; });
    };
    // For an array, a row index may well be what names its rows.
    if (!index_.numbers_rows() || differing() == readings.end()) {
      prefer(readings, [&](const auto& reading) { return !is_row_index(reading); });
    }
    if (differing() != readings.end()) refuse_both(readings[0], *differing());

    NameColumn names = std::move(readings[0]);
    if (is_row_index(names) && use_ == TableUse::kLabels) check_row_index(names);
    if (index_.numbers_rows() && !table_.is_titled_name(names.number)) refuse_numbered_files(names);
    rivals.erase(names.number);
    names.rivals = std::move(rivals);
    return names;
  }

  // Keeps the readings that pass the test, if any does.
  template <class Test>
  static void prefer(Readings& readings, const Test& test) {
    if (readings.size() > 1 && std::ranges::any_of(readings, test)) {
      std::erase_if(readings, std::not_fn(test));
    }
  }

  bool is_row_index(const NameColumn& reading) const {
    return reading.holds_numbers && table_.is_titled_index(reading.number);
  }

  // Returns the columns that could hold the names, of which there is at least one.
  Readings possible_readings() const {
    const bool has_file_names =
        !index_.numbers_rows() && std::ranges::any_of(table_.columns, [&](const auto& column) {
          return holds_file_names(column.number);
        });
    Readings readings;
    std::string passed_over;
    for (const TableLayout::Column& column : table_.columns) {
      if (column.distinct == 0) continue;
      NameColumn reading = reading_of(column);
      const bool is_label = options_.label_key.empty()
                                ? table_.is_titled_label(column.number)
                                : table_.has_key(column.number, options_.label_key);
      if (reading.holds_numbers && is_label) continue;
      const bool only_counts =
          use_ == TableUse::kList && is_row_index(reading) && table_.counts_rows(column.number);
      if (!only_counts && !(reading.holds_numbers && has_file_names)) {
        readings.push_back(std::move(reading));
      } else if (passed_over.empty()) {
        passed_over = fmt::format("; if the numbers in column {} are the names, {}",
                                  table_.key_of(column.number), how_to_choose(column.number));
      }
    }
    if (readings.empty()) refuse_no_names(passed_over);
    return readings;
  }

  // In a table of two columns, the one that gives an item two labels holds the labels itself.
  bool contradicts_itself(const NameColumn& reading) const {
    if (table_.columns.size() != 2) return false;
    std::map<int64_t, std::string_view> labels;
    for (size_t i = 0; i < table_.rows.size(); ++i) {
      if (!reading.items[i]) continue;
      const std::string_view label = table_.rows[i].cell(1 - reading.number);
      if (labels.emplace(*reading.items[i], label).first->second != label) return true;
    }
    return false;
  }

  // pandas keeps its index through shuffles and resets it after filters, and nothing in the table
  // says whether the items went the same way.
  void check_row_index(const NameColumn& names) const {
    const std::string choice = how_to_choose(names.number);
    const std::string key = table_.key_of(names.number);
    if (!index_.numbers_rows()) {
      if (table_.columns.size() <= 2) return;
      fail_input(
          "{}: only the row index (column {}) fits the items' names, which look like '{}'. If "
          "another column should name them, mend it; if the files are named by the index, {}",
          file(), key, index_.names()[0], choice);
    }
    const bool counts = table_.counts_rows(names.number);
    const bool covers_all = names.distinct == index_.names().size();
    if (counts && !covers_all) {
      fail_input(
          "{}: its row index counts {} rows, but the array has {}. If rows were dropped, the "
          "labels have shifted, so add a column of names; if the first rows are meant, {}",
          file(), format_count(static_cast<int64_t>(names.distinct)),
          format_count(std::ssize(index_.names())), choice);
    }
    if (!counts && covers_all) {
      fail_input(
          "{}: its row index (column {}) is out of order, so a label may belong to the array's row "
          "of that number or to the row at its own place. For the number, {}; for the place, save "
          "the table after reset_index(drop=True)",
          file(), key, choice);
    }
  }

  // The array may have been stacked from those files in the table's order, or in their numbers'.
  void refuse_numbered_files(const NameColumn& names) const {
    for (const TableLayout::Column& column : table_.columns) {
      if (!holds_mostly(column.number, is_file_name)) continue;
      std::set<int64_t> named;
      std::optional<size_t> differing;
      for (size_t i = table_.body; i < table_.rows.size(); ++i) {
        const auto item = index_.find(base_of_name(table_.rows[i].cell(column.number)));
        if (item) named.insert(*item);
        if (item && item != names.items[i] && !differing) differing = i;
      }
      if (!differing || named.size() != index_.names().size()) continue;
      const CsvRow& row = table_.rows[*differing];
      fail_input(
          "{}:{}: this row may be for the array's row {}, by column {}, or for row {}, by '{}'. "
          "For the first, {}; for the second, write the numbers alone",
          file(), row.line, row.cell(names.number), table_.key_of(names.number),
          base_of_name(row.cell(column.number)), row.cell(column.number),
          how_to_choose(names.number));
    }
  }

  // A list in a recipe has no option to go with it.
  std::string how_to_choose(size_t column) const {
    return !options_.from_command_line ? "keep only that column"
                                       : fmt::format("give --name-key '{}'", table_.key_of(column));
  }

  [[noreturn]] void refuse_both(const NameColumn& a, const NameColumn& b) const {
    const size_t i = std::ranges::mismatch(a.items, b.items).in1 - a.items.begin();
    const auto describe = [&](const NameColumn& reading) {
      return fmt::format("'{}' by column {}{}", table_.rows[i].cell(reading.number),
                         table_.key_of(reading.number),
                         is_row_index(reading) ? " (the row index)" : "");
    };
    fail_input("{}:{}: two columns could hold the names: this row is for {}, but for {}; {}",
               file(), table_.rows[i].line, describe(a), describe(b),
               !options_.from_command_line ? "keep only one" : "choose one with --name-key");
  }

  [[noreturn]] void refuse_no_names(std::string_view hint) const {
    fail_input(
        "{}: no row names an item; its last row has '{:.200}'{}{}", file(),
        fmt::to_string(fmt::join(table_.rows.back().cells, " ")),
        index_.names().empty() ? "" : fmt::format(", and names look like '{}'", index_.names()[0]),
        hint);
  }

  const TableLayout& table_;
  const NameIndex& index_;
  const TableOptions& options_;
  TableUse use_;
};

}  // namespace

NameColumn choose_name_column(const TableLayout& table, const NameIndex& index,
                              const TableOptions& options, TableUse use) {
  return NameColumnChoice(table, index, options, use).choose();
}

}  // namespace lockstep
