#include "store/table/table_layout.h"

#include <algorithm>
#include <initializer_list>
#include <ranges>

#include "store/table/spelling.h"

namespace lockstep {
namespace {

// NumPy's savetxt puts "# " before a header.
bool is_title_among(std::string_view title, std::initializer_list<std::string_view> titles) {
  if (title.size() > 1 && title[0] == '#') title.remove_prefix(1);
  const std::string key = spelling_key(title);
  return std::ranges::any_of(titles, [&](auto known) { return spelling_key(known) == key; });
}

bool is_name_title(std::string_view title) {
  return is_title_among(title, {"name", "file", "filename", "fname", "path", "filepath", "image",
                                "audio", "item", "row"});
}

size_t count_distinct(const std::vector<std::optional<int64_t>>& items, const NameIndex& index) {
  std::vector<bool> seen(index.names().size() + 1);  // The first is for `kAmbiguous`.
  for (const auto& item : items) {
    if (item) seen[*item + 1] = true;
  }
  return std::ranges::count(seen, true);
}

// A column scores by the distinct items that it names, then by such rows that have another cell.
std::pair<size_t, size_t> score_of(const TableLayout& table, const TableLayout::Column& column) {
  size_t with_more = 0;
  for (size_t i = 0; i < table.rows.size(); ++i) {
    with_more += column.items[i] && table.rows[i].cells.size() > 1 ? 1 : 0;
  }
  return {column.distinct, with_more};
}

const TableLayout::Column& fullest_column(const TableLayout& table) {
  return *std::ranges::max_element(table.columns, {},
                                   [&](const auto& column) { return score_of(table, column); });
}

TableLayout split_into_cells(const std::string& text, const NameIndex& index) {
  constexpr size_t kMaxColumns = 64;
  TableLayout best;
  std::pair<size_t, size_t> best_score;
  for (const char separator : {',', ';', '\t', '|', '\n', ' '}) {
    if (separator != '\n' && text.find(separator) == std::string::npos) continue;
    TableLayout table{.separator = separator, .rows = parse_csv(text, separator)};
    size_t width = 0;
    for (const CsvRow& row : table.rows) width = std::max(width, row.cells.size());
    for (size_t column = 0; column < std::min(width, kMaxColumns); ++column) {
      table.columns.push_back(table.match(column, index));
    }
    if (table.rows.empty()) continue;
    const auto score = score_of(table, fullest_column(table));
    // Spaces are a last resort, since other cells have them inside.
    const bool is_better = separator == ' ' ? score.first > best_score.first : score > best_score;
    if (!is_better && !best.rows.empty()) continue;
    best = std::move(table);
    best_score = score;
  }
  return best;
}

// pandas titles the columns of a table that has no titles 0, 1 and so on.
bool has_numbered_header(const TableLayout& table) {
  const CsvRow& row = table.rows[0];
  const size_t start = row.cells[0].empty() ? 1 : 0;
  for (size_t column = start; column < row.cells.size(); ++column) {
    if (row.cells[column] != std::to_string(column - start)) return false;
  }
  return table.rows.size() > 1 &&
         (start == 1 || std::ranges::any_of(table.rows[1].cells, is_file_name));
}

// A row for an item that is not being packed resembles the rows below it.
bool resembles_data(const TableLayout& table, const CsvRow& row, size_t names, size_t first) {
  constexpr size_t kRowsCompared = 100;
  if (std::ranges::any_of(row.cells, is_file_name)) return true;
  if (!row.cell(names).empty() &&
      looks_like_a_name(row.cell(names), table.rows[first].cell(names))) {
    return true;
  }
  for (size_t i = first; i < std::min(table.rows.size(), first + kRowsCompared); ++i) {
    for (size_t column = 0; column < row.cells.size(); ++column) {
      if (!row.cells[column].empty() && row.cells[column] == table.rows[i].cell(column))
        return true;
    }
  }
  return false;
}

std::optional<size_t> find_header(const TableLayout& table, const TableOptions& options) {
  if (has_numbered_header(table)) return 0;
  const TableLayout::Column& names = fullest_column(table);
  size_t first = 0;
  while (first < table.rows.size() && !(names.items[first] && table.rows[first].cells.size() > 1)) {
    ++first;
  }
  if (first == table.rows.size()) return std::nullopt;

  constexpr size_t kMostRowsAbove = 50;
  const size_t above = std::min(first, kMostRowsAbove);
  const auto is_known = [&](const std::string& cell) {
    return !cell.empty() && !is_all_digits(cell) &&
           (is_usual_title(cell) || is_title_among(cell, {options.name_key, options.label_key}));
  };
  const auto has_known_titles = [&](size_t i) {
    const CsvRow& row = table.rows[i];
    return row.cells.size() > 1 && !names.items[i] && !is_all_digits(row.cell(names.number)) &&
           std::ranges::none_of(row.cells, is_file_name) &&
           std::ranges::any_of(row.cells, is_known);
  };
  for (size_t i = above; i-- > 0;) {
    if (has_known_titles(i)) return i;
  }
  // A number in a title may happen to name an item, so the header is sought a little further.
  constexpr size_t kMostTitleRows = 5;
  if (is_all_digits(table.rows[first].cell(names.number))) {
    for (size_t i = first; i < std::min(table.rows.size(), kMostTitleRows); ++i) {
      if (has_known_titles(i)) return i;
    }
  }
  for (size_t i = above; i-- > 0;) {
    const CsvRow& row = table.rows[i];
    const bool is_wide = row.width + (row.starts_quoted ? 1 : 0) >= table.rows[first].cells.size();
    if (row.cells.size() > 1 && is_wide && !resembles_data(table, row, names.number, first))
      return i;
  }
  return std::nullopt;
}

// Between spaces, the sign that NumPy's savetxt puts before a header becomes a cell.
bool has_comment_sign(const TableLayout& table) {
  return table.separator == ' ' && table.header.cells[0] == "#" &&
         table.rows.back().width + 1 == table.header.width;
}

// R's write.table quotes its titles, and gives the row numbers none.
bool lacks_index_title(const TableLayout& table) {
  return table.header.starts_quoted && table.counts_rows(0) &&
         std::ranges::all_of(table.rows | std::views::drop(table.body), [&](const CsvRow& row) {
           return row.width == table.header.width + 1;
         });
}

}  // namespace

TableLayout::Column TableLayout::match(size_t column, const NameIndex& index) const {
  Column matched{.number = column};
  matched.items.resize(rows.size());
  for (size_t i = body; i < rows.size(); ++i) matched.items[i] = index.find(rows[i].cell(column));
  matched.distinct = count_distinct(matched.items, index);
  return matched;
}

bool TableLayout::has_key(size_t column, std::string_view key) const {
  if (is_all_digits(key) && key.size() < 4) return key == std::to_string(column + 1);
  return !key.empty() && is_title_among(header.cell(column), {key});
}

std::string TableLayout::key_of(size_t column) const {
  const std::string_view title = header.cell(column);
  const bool selects_it =
      !title.empty() && !is_all_digits(title) && std::ranges::count(header.cells, title) == 1;
  return selects_it ? std::string(title) : std::to_string(column + 1);
}

bool TableLayout::is_titled_label(size_t column) const {
  return is_label_title(header.cell(column));
}

bool TableLayout::is_titled_name(size_t column) const {
  return is_name_title(header.cell(column));
}

bool TableLayout::is_titled_text(size_t column) const {
  return is_title_among(header.cell(column), {"sentence", "text", "transcript", "transcription",
                                              "caption", "comment", "note", "notes"});
}

bool TableLayout::is_titled_index(size_t column) const {
  const std::string_view title = header.cell(column);
  if (title.empty()) return column == 0 && !header.cells.empty();
  return title.starts_with("Unnamed: 0") || title == "...1" ||
         (column < 2 && is_title_among(title, {"index", "level_0", "X", "#", "No", "Nr"}));
}

bool TableLayout::counts_rows(size_t column) const {
  std::optional<int64_t> last;
  for (size_t i = body; i < rows.size(); ++i) {
    const auto number = rows[i].width > 1 ? as_whole_number(rows[i].cell(column)) : std::nullopt;
    if (!number) continue;
    if (last ? *number != *last + 1 : *number > 1) return false;
    last = number;
  }
  return last.has_value();
}

TableLayout read_table_layout(const fs::path& file, const NameIndex& index,
                              const TableOptions& options) {
  TableLayout table = table_layout_of(read_text_file(file, options.encoding), index, options);
  table.file = file;
  return table;
}

TableLayout table_layout_of(const std::string& text, const NameIndex& index,
                            const TableOptions& options) {
  TableLayout table = split_into_cells(text, index);
  const auto header = table.rows.empty() ? std::nullopt : find_header(table, options);
  if (!header) return table;
  table.header = table.rows[*header];
  table.body = *header + 1;
  if (lacks_index_title(table)) {
    table.header.cells.insert(table.header.cells.begin(), "");
    ++table.header.width;
  } else if (has_comment_sign(table)) {
    table.header.cells.erase(table.header.cells.begin());
    --table.header.width;
  }
  for (TableLayout::Column& column : table.columns) {
    std::fill_n(column.items.begin(), table.body, std::nullopt);
    column.distinct = count_distinct(column.items, index);
  }
  return table;
}

bool is_file_name(std::string_view text) {
  return kind_by_extension(text) != MediaKind::kOther;
}

bool looks_like_a_name(std::string_view text, std::string_view known_name) {
  const auto without_digits = [](std::string_view name) {
    std::string rest(name);
    std::erase_if(rest, [](char c) { return c >= '0' && c <= '9'; });
    return rest;
  };
  return is_file_name(text) || without_digits(text) == without_digits(known_name);
}

bool is_label_title(std::string_view title) {
  return is_title_among(title, {"label", "class"});
}

bool is_usual_title(std::string_view text) {
  return is_label_title(text) || is_name_title(text) || is_title_among(text, {"id"});
}

}  // namespace lockstep
