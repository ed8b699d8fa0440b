#include "store/table/metadata.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include <utility>
#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"
#include "store/table/json_object.h"
#include "store/table/spelling.h"
#include "store/table/table_layout.h"

namespace lockstep {
namespace {

constexpr std::string_view kBlank = " \t\n";

std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

bool starts_as_json(std::string_view text) {
  text = without_blanks(text);
  if (text.starts_with('[')) text = without_blanks(text.substr(1));
  return text.starts_with('{');
}

// A list of objects, as `json.dump` writes it, is read as its lines would be.
void read_json_rows(std::string_view text, MetadataTable& table) {
  int64_t line = 1;
  const char* counted = text.data();
  text = without_blanks(text);
  const bool is_list = text.starts_with('[') && text.ends_with(']');
  if (is_list) text = without_blanks(text.substr(1, text.size() - 2));
  while (!text.empty()) {
    const char* const here = text.data();
    line += std::count(std::exchange(counted, here), here, '\n');
    table.lines.push_back(line);
    table.records.add_row();
    try {
      for (const auto& [key, value] : take_json_object(text)) {
        if (table.records.add_cell(table.records.add_column(to_nfc(key)), value)) continue;
        fail_input("the key '{:.80}' is there twice; keep one", printable(key));
      }
    } catch (const InputError& error) {
      fail_input("{}:{}: {}", table.file.string(), line, error.what());
    }
    if (is_list && text.starts_with(',')) text = without_blanks(text.substr(1));
  }
}

// The last cell takes the rest of the line, as a sentence after a name does.
void for_each_spaced_row(std::string_view text, size_t width, const CsvVisitor& visit) {
  for (int64_t line = 1; !text.empty(); ++line) {
    const size_t end = std::min(text.find('\n'), text.size());
    std::string_view rest = without_blanks(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    CsvRow row{.line = line};
    while (!rest.empty()) {
      const bool is_last = row.cells.size() + 1 == width;
      row.cells.emplace_back(is_last ? rest : rest.substr(0, rest.find_first_of(kBlank)));
      rest = without_blanks(rest.substr(row.cells.back().size()));
    }
    row.width = row.cells.size();
    if (row.width > 0) visit(row);
  }
}

// An utterance is named SPEAKER-CHAPTER-NUMBER.
void read_transcript_rows(std::string_view text, MetadataTable& table) {
  for (const auto* title : {"id", "text", "speaker", "chapter"}) table.records.add_column(title);
  for_each_spaced_row(text, 2, [&](CsvRow& row) {
    const std::string_view id = row.cell(0);
    table.lines.push_back(row.line);
    table.records.add_row();
    table.records.add_cell(0, id);
    table.records.add_cell(1, row.cell(1));
    if (std::ranges::count(id, '-') != 2) return;
    const size_t dash = id.find('-');
    table.records.add_cell(2, id.substr(0, dash));
    table.records.add_cell(3, id.substr(dash + 1, id.rfind('-') - dash - 1));
  });
}

std::string first_lines(std::string_view text) {
  constexpr int kLines = 200;
  constexpr size_t kBytes = 1'000'000;
  size_t end = 0;
  for (int i = 0; i < kLines && end < std::min(text.size(), kBytes); ++i) {
    end = std::min(text.find('\n', end), text.size() - 1) + 1;
  }
  return std::string(text.substr(0, std::min(end, kBytes)));
}

// Where no name is known, the separator is the one that gives the most rows the same width.
TableLayout layout_by_looks(const std::string& head, size_t titles) {
  TableLayout best{.separator = titles > 1 ? ' ' : '\n'};
  best.rows = parse_csv(head, best.separator);
  size_t most = 0;
  for (const char separator : {'\t', '|', ';', ','}) {
    std::vector<CsvRow> rows = parse_csv(head, separator);
    if (!rows.empty() && rows[0].cells[0].starts_with("sep=")) rows.erase(rows.begin());
    const size_t width = titles > 0 || rows.empty() ? titles : rows[0].width;
    const auto fitting = static_cast<size_t>(std::ranges::count(rows, width, &CsvRow::width));
    if (width < 2 || fitting <= most) continue;
    most = fitting;
    best = {.separator = separator, .rows = std::move(rows)};
  }
  return best;
}

// Returns the first row in which some cell names an item, or the number of rows.
size_t first_naming_row(const TableLayout& layout, std::string_view* name) {
  for (size_t row = layout.body; row < layout.rows.size(); ++row) {
    for (const TableLayout::Column& column : layout.columns) {
      if (!column.items[row]) continue;
      *name = layout.rows[row].cell(column.number);
      return row;
    }
  }
  return layout.rows.size();
}

// Returns a layout whose header has the titles, and the line of the file's own header or 0.
TableLayout find_metadata_layout(const std::string& text, const fs::path& file,
                                 const std::vector<std::string>& titles, const NameIndex& index,
                                 const TableOptions& options) {
  const std::string head = first_lines(text);
  TableLayout layout = table_layout_of(head, index, options);
  std::string_view found_name;
  const size_t first = first_naming_row(layout, &found_name);
  const std::string name(found_name);
  if (first == layout.rows.size()) layout = layout_by_looks(head, titles.size());
  if (layout.rows.empty()) fail_input("{} is empty; it needs a row for each item", file.string());
  if (layout.header.cells.empty()) {
    const auto is_data = [&](const std::string& cell) {
      return is_file_name(cell) ||
             (!cell.empty() && !name.empty() && looks_like_a_name(cell, name));
    };
    if (std::ranges::none_of(layout.rows[0].cells, is_data)) layout.header = layout.rows[0];
  }
  if (!titles.empty()) {
    // A row for a file that is missing must not pass for a header.
    const CsvRow& header = layout.header;
    const bool is_sure = header.cells == titles || (!header.cells.empty() && !name.empty() &&
                                                    is_usual_title(header.cells[0]));
    layout.header = {.line = is_sure ? header.line : 0, .cells = titles, .width = titles.size()};
  } else if (layout.header.cells.empty()) {
    fail_input("{}:{}: the table has no header; name its columns, as in --columns name,text",
               file.string(), layout.rows[0].line);
  }
  return layout;
}

// Tables of sentences use tabs or bars so as to need no quoting, but pandas and spreadsheets quote
// there too. Such a writer leaves no quote outside a quoted cell, and quotes for a reason.
bool was_quoted_by_a_writer(const std::string& text, const TableLayout& layout) {
  if (layout.separator != '\t' && layout.separator != '|') return true;
  if (text.find('"') == std::string::npos) return false;
  const auto has_title = [&](std::string_view title) {
    return std::ranges::count(layout.header.cells, title) > 0;
  };
  const bool is_common_voice = has_title("path") && has_title("sentence");
  if (is_common_voice && layout.header.quoted.empty()) return false;
  const std::string special = {'"', '\n', layout.separator};
  bool has_loose_quote = false;
  bool has_reason = false;
  bool quotes_just_commas = layout.separator == '\t';  // Excel does.
  bool quotes_every_row = true;
  int64_t rows = 0;
  for_each_csv_row(text, layout.separator, CsvQuotes::kExact, [&](CsvRow& row) {
    ++rows;
    quotes_every_row = quotes_every_row && row.starts_quoted;
    for (size_t column = 0; column < row.cells.size(); ++column) {
      const std::string& cell = row.cells[column];
      const bool is_quoted = std::ranges::binary_search(row.quoted, column);
      has_loose_quote = has_loose_quote || (!is_quoted && cell.find('"') != std::string::npos);
      has_reason = has_reason || (is_quoted && cell.find_first_of(special) != std::string::npos);
      quotes_just_commas = quotes_just_commas && is_quoted == (cell.find(',') != std::string::npos);
    }
  });
  return !has_loose_quote && (has_reason || quotes_just_commas || !layout.header.quoted.empty() ||
                              (quotes_every_row && rows > 0));
}

// A stray quote that a later row closes is valid CSV, but has swallowed the rows between.
void refuse_swallowed_items(const CsvRow& row, const MetadataTable& table, const NameIndex& index) {
  for (const size_t column : row.quoted) {
    if (row.cell(column).find('\n') == std::string_view::npos) continue;
    for_each_csv_row(row.cell(column), table.separator, CsvQuotes::kText, [&](CsvRow& inner) {
      for (const std::string& cell : inner.cells) {
        if (inner.width < 2 || is_all_digits(cell) || !index.find(cell)) continue;
        fail_input(
            "{}:{}: a quote opens here and closes on a later line, so '{}' may be part of one cell "
            "or name a row of its own; put each cell that has quotes in quotes, and double those "
            "inside it",
            table.file.string(), row.line, cell);
      }
    });
  }
}

void add_titles(const CsvRow& header, MetadataTable& table) {
  try {
    for (size_t column = 0; column < header.cells.size(); ++column) {
      const std::string_view written = without_blanks(header.cells[column]);
      const std::string title =
          written.empty() ? fmt::format("column_{}", column + 1) : to_nfc(written);
      if (table.records.add_column(title) == column) continue;
      fail_input("two columns are titled '{}'; give each a title of its own", title);
    }
  } catch (const InputError& error) {
    fail_input("{}:{}: {}", table.file.string(), std::max<int64_t>(1, header.line), error.what());
  }
}

void read_delimited_rows(const std::string& text, const TableLayout& layout, const NameIndex& index,
                         MetadataTable& table) {
  const CsvRow& header = layout.header;
  table.separator = layout.separator;
  add_titles(header, table);
  const size_t width = header.cells.size();
  size_t narrowest = SIZE_MAX;
  const CsvVisitor add_row = [&](CsvRow& row) {
    if (row.line <= header.line || row.cells == header.cells) return;
    if (row.width == 1 && width > 1 && row.cells[0].starts_with('#')) return;
    refuse_swallowed_items(row, table, index);
    // A separator at the end of a row is harmless only where no cell can have shifted.
    const bool may_have_shifted = row.width > std::max(narrowest, header.width) &&
                                  row.cells.size() >= std::max<size_t>(width, 3);
    if (row.cells.size() > width || may_have_shifted) {
      fail_input(
          "{}:{}: this row has {} cells, but {} {}: '{:.200}'. Put quotes around a cell that holds "
          "the separator, or give every column a title",
          table.file.string(), row.line, row.width,
          header.line > 0 ? "the header has" : "--columns names", width,
          fmt::to_string(fmt::join(row.cells, std::string(1, table.separator))));
    }
    narrowest = std::min(narrowest, row.width);
    table.lines.push_back(row.line);
    table.records.add_row();
    for (size_t i = 0; i < row.cells.size(); ++i) table.records.add_cell(i, row.cells[i]);
  };
  if (layout.separator == ' ' && !layout.rows.back().starts_quoted) {
    for_each_spaced_row(text, width, add_row);
  } else {
    const bool is_quoted = was_quoted_by_a_writer(text, layout);
    for_each_csv_row(text, layout.separator, is_quoted ? CsvQuotes::kExact : CsvQuotes::kText,
                     add_row);
  }
  if (header.line == 0 && table.records.rows() > 0 &&
      std::ranges::none_of(layout.rows, [&](const CsvRow& row) { return row.width >= width; })) {
    fail_input("{}: --columns names {} columns, but its rows have {}", table.file.string(), width,
               layout.rows[0].width);
  }
}

}  // namespace

std::string MetadataTable::place(int64_t row) const {
  return fmt::format("{}:{}", file.string(), lines[row]);
}

std::optional<size_t> MetadataTable::column_with_key(std::string_view key) const {
  if (const auto column = records.find_column(to_nfc(key))) return column;
  const std::vector<std::string>& titles = records.columns();
  for (size_t column = 0; column < titles.size(); ++column) {
    if (key == std::to_string(column + 1) || spelling_key(key) == spelling_key(titles[column])) {
      return column;
    }
  }
  return std::nullopt;
}

bool is_transcript_name(std::string_view name) {
  return name.ends_with(".trans.txt");
}

MetadataTable read_metadata(const fs::path& file, const std::vector<std::string>& titles,
                            const NameIndex& index, const TableOptions& options) {
  if (const InputFile input(file); input.size() >= 4) {
    std::array<char, 4> start{};
    input.read(0, start.data(), start.size());
    if (std::string_view(start.data(), start.size()) == "PAR1") {
      fail_input("{} is Parquet, which lockstep.pack reads from Python; see docs/datasets.md",
                 file.string());
    }
  }
  const std::string text = read_text_file(file, options.encoding);
  MetadataTable table{.file = file};
  if (starts_as_json(text) || (file.extension() == ".jsonl" && !without_blanks(text).empty())) {
    if (!titles.empty()) {
      fail_input("{} is JSON, whose keys name the columns; leave out --columns", file.string());
    }
    read_json_rows(text, table);
  } else if (titles.empty() && is_transcript_name(file.native())) {
    table.separator = ' ';
    read_transcript_rows(text, table);
  } else {
    read_delimited_rows(text, find_metadata_layout(text, file, titles, index, options), index,
                        table);
  }
  if (table.records.rows() == 0 || table.records.columns().empty()) {
    fail_input("{} has no rows; it needs one for each item", file.string());
  }
  return table;
}

}  // namespace lockstep
