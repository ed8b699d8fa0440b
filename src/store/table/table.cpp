#include "store/table/table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "store/table/name_column.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

constexpr size_t kMostNamesSearched = 100'000;

std::string nearest_item_hint(std::string_view written, const NameIndex& index) {
  if (index.names().size() > kMostNamesSearched) return "";
  const std::string near = nearest_name(written, {index.names().begin(), index.names().end()});
  return near.empty() ? "" : fmt::format("; did you mean '{}'?", near);
}

// A misspelt first name must not pass for a title, or its item would stay in the training set.
bool is_nearly_a_name(std::string_view written, const NameIndex& index) {
  if (is_usual_title(written) || index.names().size() > kMostNamesSearched) return false;
  const std::string_view base = base_of_name(written);
  std::vector<std::string> bases;
  for (const std::string_view name : index.names()) {
    const std::string_view other = base_of_name(name);
    if (std::abs(std::ssize(other) - std::ssize(base)) <= 2) bases.emplace_back(other);
  }
  return !nearest_name(base, bases).empty();
}

// A stray quote that a later row closes is valid CSV, but has swallowed the rows between.
void refuse_swallowed_rows(const TableLayout& table, const NameColumn& names,
                           const NameIndex& index) {
  for (const CsvRow& row : table.rows | std::views::drop(table.body)) {
    for (const std::string& cell : row.cells) {
      if (cell.find('\n') == std::string::npos) continue;
      for (const CsvRow& inner : parse_csv(cell, table.separator)) {
        for (size_t column = 0; inner.width > 1 && column < inner.cells.size(); ++column) {
          const std::string& text = inner.cells[column];
          const bool may_be_name =
              names.holds_numbers ? column == names.number && inner.line > 1 : !is_all_digits(text);
          if (!may_be_name || !index.find(text)) continue;
          fail_input(
              "{}:{}: a quote opens here and closes on a later line, so '{}' may be part of one "
              "cell or name a row of its own; put each cell that has quotes in quotes, and double "
              "those inside it",
              table.file.string(), row.line, text);
        }
      }
    }
  }
}

// A cell too many shifts the label or cuts it short.
void refuse_long_rows(const TableLayout& table, const NameColumn& names) {
  size_t narrowest = SIZE_MAX;
  for (size_t i = 0; i < table.rows.size(); ++i) {
    if (names.items[i] && table.rows[i].width > 1) {
      narrowest = std::min(narrowest, table.rows[i].width);
    }
  }
  const size_t titles = table.header.cells.size();
  for (size_t i = table.body; i < table.rows.size(); ++i) {
    const CsvRow& row = table.rows[i];
    if (!names.items[i] && std::ranges::none_of(row.cells, is_file_name)) continue;
    // A separator at the end of a row is harmless only where no cell can have shifted.
    const bool may_have_shifted = titles > 0 &&
                                  row.width > std::max(narrowest, table.header.width) &&
                                  row.cells.size() >= std::max<size_t>(titles, 3);
    const size_t most = titles > 0 ? table.header.width : narrowest;
    if (row.cells.size() <= most && !may_have_shifted) continue;
    fail_input(
        "{}:{}: this row has {} cells, but {} {}: '{:.200}'. Put quotes around a cell that holds "
        "the separator, or give every row the same cells",
        table.file.string(), row.line, row.width, titles > 0 ? "the header has" : "others have",
        most, fmt::to_string(fmt::join(row.cells, std::string(1, table.separator))));
  }
}

size_t choose_label_column(const TableLayout& table, const NameColumn& names,
                           const std::string& key) {
  std::set<size_t> filled;
  for (size_t i = 0; i < table.rows.size(); ++i) {
    for (size_t c = 0; names.items[i] && c < table.rows[i].cells.size(); ++c) {
      if (c != names.number && !table.rows[i].cells[c].empty()) filled.insert(c);
    }
  }
  // A column that is titled as the labels holds them even if it is empty.
  for (size_t c = 0; c < table.header.cells.size(); ++c) {
    if (c != names.number && table.is_titled_label(c)) filled.insert(c);
  }
  if (key.empty()) {
    std::erase_if(filled, [&](size_t c) {
      return table.is_titled_index(c) && (table.header.cell(c).empty() || table.counts_rows(c));
    });
    const bool starts_with_index = filled.size() > 1 && filled.contains(0) &&
                                   !table.is_titled_label(0) &&
                                   (names.rivals.contains(0) || table.counts_rows(0));
    if (starts_with_index) filled.erase(0);
  }
  if (filled.empty()) fail_input("{}: it has names but no column of labels", table.file.string());
  if (key.empty() && filled.size() == 1) {
    const size_t only = *filled.begin();
    if (!table.is_titled_text(only)) return only;
    fail_input(
        "{0}: its only other column, {1}, seems to hold free text and not classes; add a column of "
        "labels, or give --label-key '{1}'",
        table.file.string(), table.key_of(only));
  }

  std::vector<size_t> fitting;
  std::vector<std::string> choices;
  for (const size_t c : filled) {
    if (key.empty() ? table.is_titled_label(c) : table.has_key(c, key)) fitting.push_back(c);
    choices.push_back(table.key_of(c));
  }
  if (fitting.size() == 1) return fitting[0];
  fail_input("{}: {}; choose one of {} with --label-key", table.file.string(),
             key.empty() ? "several columns could hold the labels"
                         : fmt::format("'{}' does not name one column of labels", key),
             fmt::join(choices, ", "));
}

/// The rows of a table that name no item, and the items that have no row.
struct Unmatched {
  std::vector<const CsvRow*> rows;
  std::vector<std::string_view> names;
};

// Numbers that are offset against the items' still name most of them, and all wrongly.
void refuse_shifted_numbers(const TableLayout& table, const NameColumn& names,
                            const NameIndex& index, const Unmatched& unmatched) {
  if (unmatched.names.empty() && !index.numbers_rows()) return;
  for (const CsvRow* row : unmatched.rows) {
    const std::string_view written = row->cell(names.number);
    const std::vector<double> readings = readings_as_number(written);
    if (row->width < 2 || readings.empty()) continue;
    if (readings.size() > 1) {
      fail_input("{}:{}: the name '{}' may be {} or {}; write it without a separator of thousands",
                 table.file.string(), row->line, written, readings[0], readings[1]);
    }
    fail_input(
        "{}:{}: no item is numbered {}{}, so the table may count the items in another way or "
        "belong to other data. If its numbers are the items' names, give --name-key '{}'",
        table.file.string(), row->line, written,
        unmatched.names.empty() ? "" : fmt::format(" and no row names {}", unmatched.names[0]),
        table.key_of(names.number));
  }
}

void refuse_misspelt_names(const TableLayout& table, const NameColumn& names,
                           const Unmatched& unmatched) {
  if (unmatched.rows.empty()) return;
  std::map<std::string, std::string_view> by_spelling;
  for (const std::string_view name : unmatched.names) {
    by_spelling.emplace(spelling_key(base_of_name(name)), name);
  }
  for (const CsvRow* row : unmatched.rows) {
    const std::string_view written = row->cell(names.number);
    const auto twin = by_spelling.find(spelling_key(base_of_name(written)));
    if (written.starts_with('#') || twin == by_spelling.end()) continue;
    fail_input("{}:{}: no item is named '{}', and no row names '{}'; spell it as the item does",
               table.file.string(), row->line, printable(written), twin->second);
  }
}

Unmatched find_unmatched(const TableLayout& table, const NameColumn& names, const NameIndex& index,
                         const std::vector<TableLabel>& labels) {
  Unmatched unmatched;
  bool is_among_items = !table.header.cells.empty();
  for (size_t i = table.body; i < table.rows.size(); ++i) {
    const CsvRow& row = table.rows[i];
    is_among_items = is_among_items || names.items[i];
    if (names.items[i] || row.cells == table.header.cells) continue;
    if (is_among_items || row.cells.size() > 1 || is_file_name(row.cell(names.number))) {
      unmatched.rows.push_back(&row);
    }
  }
  for (int64_t item = 0; item < std::ssize(labels); ++item) {
    if (labels[item].line == 0 && index.may_be_item(item)) {
      unmatched.names.push_back(index.names()[item]);
    }
  }
  return unmatched;
}

}  // namespace

std::vector<int64_t> read_ordered_name_list(const fs::path& file, const NameIndex& index,
                                            const TableOptions& options) {
  const TableLayout table = read_table_layout(file, index, options);
  if (table.rows.empty()) return {};
  const NameColumn names = choose_name_column(table, index, options, TableUse::kList);
  refuse_swallowed_rows(table, names, index);
  const auto first = std::ranges::find_if(names.items, [](auto item) { return item.has_value(); });
  const std::string_view first_name = table.rows[first - names.items.begin()].cell(names.number);
  std::vector<int64_t> items;
  std::vector<bool> is_listed(index.names().size());
  for (size_t i = 0; i < table.rows.size(); ++i) {
    const CsvRow& row = table.rows[i];
    const std::string_view written = row.cell(row.cell(names.number).empty() ? 0 : names.number);
    const bool is_known_header =
        row.cells == table.header.cells && (is_usual_title(written) || is_all_digits(written));
    if (const auto item = names.items[i]) {
      if (!is_listed[*item]) items.push_back(*item);
      is_listed[*item] = true;
    } else if (row.cells[0].starts_with('#') || is_known_header) {
      continue;
    } else if (!items.empty() || looks_like_a_name(written, first_name) ||
               is_nearly_a_name(written, index)) {
      fail_input("{}:{}: no item is named '{}'{}", file.string(), row.line, written,
                 nearest_item_hint(written, index));
    } else if (!is_usual_title(written)) {
      log::warning("{}:{}: '{}' names no item, and is taken for a title", file.string(), row.line,
                   written);
    }
  }
  return items;
}

std::vector<int64_t> read_name_list(const fs::path& file, const NameIndex& index,
                                    const TableOptions& options) {
  std::vector<int64_t> items = read_ordered_name_list(file, index, options);
  std::ranges::sort(items);
  return items;
}

std::vector<TableLabel> read_label_table(const fs::path& file, const NameIndex& index,
                                         const TableOptions& options) {
  const TableLayout table = read_table_layout(file, index, options);
  if (table.rows.empty())
    fail_input("{} is empty; it needs a name and a label a row", file.string());
  const NameColumn names = choose_name_column(table, index, options, TableUse::kLabels);
  refuse_swallowed_rows(table, names, index);
  refuse_long_rows(table, names);
  const size_t label_column = choose_label_column(table, names, options.label_key);

  std::vector<TableLabel> labels(index.names().size());
  for (size_t i = 0; i < table.rows.size(); ++i) {
    if (!names.items[i]) continue;
    const CsvRow& row = table.rows[i];
    const std::string_view text = row.cell(label_column);
    TableLabel& label = labels[*names.items[i]];
    if (label.text.empty()) {
      label = {std::string(text), row.line};
    } else if (label.text != text) {
      fail_input("{}:{}: {} has the label '{}' here but '{}' on line {}; keep one", file.string(),
                 row.line, index.names()[*names.items[i]], text, label.text, label.line);
    }
  }

  const Unmatched unmatched = find_unmatched(table, names, index, labels);
  if (names.holds_numbers && options.name_key.empty()) {
    refuse_shifted_numbers(table, names, index, unmatched);
  }
  refuse_misspelt_names(table, names, unmatched);
  if (!unmatched.rows.empty()) {
    const std::string_view written = unmatched.rows[0]->cell(names.number);
    log::warning("{}: rows that name no item are ignored: {}, the first on line {} ('{}'){}",
                 file.string(), format_count(std::ssize(unmatched.rows)), unmatched.rows[0]->line,
                 written, nearest_item_hint(written, index));
  }
  return labels;
}

}  // namespace lockstep
