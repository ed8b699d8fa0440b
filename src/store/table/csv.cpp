#include "store/table/csv.h"

#include <algorithm>
#include <map>
#include <optional>

#include "media/bytes.h"

namespace lockstep {
namespace {

std::string_view trim_cell(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : {" ", "\t", "\u00a0", "\u200b"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

// Takes a quoted cell from the front of `text`, if one stands there.
std::optional<std::string> take_quoted_cell(std::string_view& text, char separator) {
  size_t at = text.find_first_not_of(' ');
  if (has_text_at(text, at, "=\"")) ++at;  // ="007" keeps its leading zeros in Excel.
  if (!has_text_at(text, at, "\"")) return std::nullopt;
  std::string cell;
  for (++at;; at += 2) {
    const size_t quote = text.find('"', at);
    if (quote == std::string_view::npos) return std::nullopt;
    cell += text.substr(at, quote - at);
    at = quote;
    if (!has_text_at(text, at, "\"\"")) break;
    cell += '"';
  }
  const size_t end =
      separator == ' ' ? at + 1 : std::min(text.find_first_not_of(' ', at + 1), text.size());
  if (end < text.size() && text[end] != separator && text[end] != '\n') return std::nullopt;
  text.remove_prefix(end);
  return cell;
}

// Tells for each line, from 1, whether it has as many separators as most lines that have any.
std::vector<bool> find_complete_lines(std::string_view text, char separator) {
  std::vector<size_t> counts(2);
  for (const char c : text) {
    if (c == '\n') counts.push_back(0);
    if (c == separator) ++counts.back();
  }
  std::map<size_t, size_t> lines_with;
  for (const size_t count : counts) lines_with[count] += count > 0 ? 1 : 0;
  const size_t usual = std::ranges::max_element(lines_with, {}, [](const auto& entry) {
                         return std::pair(entry.second, entry.first);
                       })->first;
  std::vector<bool> complete;
  for (const size_t count : counts) complete.push_back(count == usual);
  return complete;
}

// Whether a cell that was read as quoted from `line` on has taken in parts of complete rows.
bool joins_complete_rows(std::string_view cell, char separator, int64_t line,
                         const std::vector<bool>& complete) {
  if (complete.empty()) return false;
  const int64_t breaks = std::ranges::count(cell, '\n');
  if (breaks == 0) return complete[line] && cell.find(separator) != std::string_view::npos;
  const auto next = complete.begin() + line + 1;
  return std::find(next, next + breaks, true) != next + breaks;
}

}  // namespace

std::vector<CsvRow> parse_csv(std::string_view text, char separator) {
  std::vector<CsvRow> rows;
  for_each_csv_row(text, separator, CsvQuotes::kTrimmed,
                   [&](CsvRow& row) { rows.push_back(std::move(row)); });
  return rows;
}

void for_each_csv_row(std::string_view text, char separator, CsvQuotes quotes,
                      const CsvVisitor& visit) {
  const auto is_end = [separator](char c) { return c == separator || c == '\n'; };
  const std::vector<bool> complete = separator == '\t' || separator == '|'
                                         ? find_complete_lines(text, separator)
                                         : std::vector<bool>();
  for (int64_t line = 1; !text.empty(); ++line) {
    CsvRow row{.line = line};
    for (bool more = true; more;) {
      // Otherwise each space of a run would search the rest of it for a quote.
      if (separator == ' ') text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
      std::string_view after_quotes = text;
      std::optional<std::string> cell =
          quotes == CsvQuotes::kText ? std::nullopt : take_quoted_cell(after_quotes, separator);
      const bool is_quoted = cell && !joins_complete_rows(*cell, separator, line, complete);
      if (is_quoted) {
        row.starts_quoted = row.starts_quoted || row.cells.empty();
        row.quoted.push_back(row.cells.size());
        text = after_quotes;
      } else {
        cell.emplace(text.begin(), std::ranges::find_if(text, is_end));
        text.remove_prefix(cell->size());
      }
      line += std::ranges::count(*cell, '\n');
      if (is_quoted && quotes == CsvQuotes::kExact) {
        row.cells.push_back(std::move(*cell));
      } else if (separator != ' ' || !cell->empty()) {
        row.cells.emplace_back(trim_cell(*cell));
      }
      more = !text.empty() && text[0] != '\n';
      text.remove_prefix(std::min<size_t>(1, text.size()));
    }
    row.width = row.cells.size();
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    if (!row.cells.empty()) visit(row);
  }
}

}  // namespace lockstep
