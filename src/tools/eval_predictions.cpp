#include "tools/eval_predictions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/log.h"
#include "core/text.h"
#include "core/utf8.h"

namespace lockstep {
namespace {

using PredictionCell = nlohmann::ordered_json;  // It is a text, a number, or null.

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string ascii_lower(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

// Returns the separator of the file's cells, or 0 for JSON Lines.
char separator_for(const fs::path& file) {
  const std::string ending = ascii_lower(file.extension());
  if (ending == ".csv") return ',';
  if (ending == ".tsv") return '\t';
  if (ending == ".jsonl") return 0;
  fail_input("--predictions {} must end in .csv, .tsv or .jsonl", file.string());
}

// Whether it has a digit, and no word but those of a number, a date or a time.
bool reads_as_number_or_date(const std::string& lower) {
  static constexpr std::array<std::string_view, 12> kMonths = {
      "january", "february", "march",     "april",   "may",      "june",
      "july",    "august",   "september", "october", "november", "december"};
  static constexpr std::array<std::string_view, 6> kMarks = {"e", "t", "a", "p", "am", "pm"};
  if (lower.find_first_of("0123456789") == std::string::npos) return false;
  if (lower.find(';') != std::string::npos) return false;  // It is a list of labels.
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz_";
  for (size_t start = lower.find_first_of(kLetters); start != std::string::npos;) {
    const size_t end = lower.find_first_not_of(kLetters, start);
    const std::string word = lower.substr(start, end - start);
    const bool is_month = word.size() >= 3 && std::ranges::any_of(kMonths, [&](auto month) {
                            return month.starts_with(word);
                          });
    if (!is_month && (start == 0 || std::ranges::count(kMarks, word) == 0)) return false;
    start = lower.find_first_of(kLetters, end);
  }
  return true;
}

// A spreadsheet shows such a number just as it is written.
bool is_plain_count(const std::string& text) {
  constexpr size_t kDigitsShown = 11;
  return !text.empty() && text.size() <= kDigitsShown && (text[0] != '0' || text.size() == 1) &&
         text.find_first_not_of("0123456789") == std::string::npos;
}

std::string table_cell(const PredictionCell& cell) {
  if (cell.is_null()) return "";
  if (cell.is_number()) return fmt::format("{}", cell.get<double>());
  const auto& given = cell.get_ref<const std::string&>();
  std::string text = as_spreadsheet_text(is_utf8(given) ? given : printable(given, true));
  // Some spreadsheets split at any of these, whatever the file's ending.
  if (text.find_first_of("\",;\t\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

// One column of the file, which one metric fills.
struct PredictionColumn {
  std::string title;
  const MeasuredSet* set;
  ShownValue ItemResult::* text = nullptr;
  std::optional<double> ItemResult::* number = nullptr;

  PredictionCell cell(size_t item) const {
    const ItemResult& result = set->results[item];
    if (text != nullptr)
      return std::visit([](const auto& x) { return PredictionCell(x); }, result.*text);
    if (result.has_nan) return NAN;
    return result.*number ? PredictionCell(*(result.*number)) : PredictionCell();
  }
};

// Metrics that read the same keys mostly show the same texts, which are written once.
std::vector<PredictionColumn> columns_of(const std::vector<MeasuredSet>& sets) {
  std::vector<PredictionColumn> columns;
  const auto name_of = [](const MeasuredSet& set) { return set.key.substr(set.key.find('/') + 1); };
  for (const auto& [title, text] : {std::pair("prediction", &ItemResult::prediction),
                                    std::pair("target", &ItemResult::target)}) {
    const size_t first = columns.size();
    for (const MeasuredSet& set : sets) {
      const auto repeats = [&](const PredictionColumn& other) {
        return other.text == text && other.set->table == set.table &&
               std::ranges::equal(other.set->results, set.results, {}, text, text);
      };
      if (std::ranges::all_of(
              set.results, [](const ShownValue& x) { return x == ShownValue(); }, text) ||
          std::ranges::any_of(columns, repeats))
        continue;
      columns.push_back({columns.size() == first ? title : name_of(set) + '/' + title, &set, text});
    }
    if (columns.size() == first) columns.push_back({title, sets.data(), text});
  }
  const auto has = [](const MeasuredSet& set, std::optional<double> ItemResult::* number) {
    return std::ranges::any_of(set.results, &std::optional<double>::has_value, number);
  };
  for (const MeasuredSet& set : sets) {
    if (has(set, &ItemResult::score))
      columns.push_back({name_of(set) + "/score", &set, nullptr, &ItemResult::score});
  }
  const auto with_loss =
      std::ranges::find_if(sets, [&](const auto& set) { return has(set, &ItemResult::loss); });
  if (with_loss != sets.end())
    columns.push_back({"cross_entropy", &*with_loss, nullptr, &ItemResult::loss});
  return columns;
}

std::string prediction_line(const std::vector<std::string>& titles,
                            const std::vector<PredictionCell>& cells, char separator) {
  if (separator == 0) {
    PredictionCell row;
    for (size_t i = 0; i < cells.size(); ++i) row[titles[i]] = cells[i];
    return row.dump(-1, ' ', false, PredictionCell::error_handler_t::replace) + '\n';
  }
  std::string line;
  for (const PredictionCell& cell : cells) line += table_cell(cell) + separator;
  line.back() = '\n';
  return line;
}

}  // namespace

std::string as_spreadsheet_text(const std::string& text) {
  // The last four are the full-width forms, which Excel runs in some languages.
  static constexpr std::array<std::string_view, 13> kStarts = {
      "=", "+", "-", "@", "'", "#", "\t", "\r", "\n", "＝", "＋", "－", "＠"};
  const size_t start = text.find_first_not_of(' ');
  if (start == std::string::npos || is_plain_count(text)) return text;
  const std::string core = ascii_lower(text.substr(start, text.find_last_not_of(' ') + 1 - start));
  const bool changes =
      std::ranges::any_of(kStarts, [&](auto mark) { return core.starts_with(mark); }) ||
      core == "true" || core == "false" || reads_as_number_or_date(core);
  return changes ? '\'' + text : text;
}

void check_predictions_file(const fs::path& file) {
  const char separator = separator_for(file);
  if (!fs::exists(file)) return;
  if (fs::is_regular_file(file)) {
    // Our files are known by their first columns.
    const InputFile input(file);
    std::string start(std::min<uint64_t>(input.size(), 8192), '\0');
    input.read(0, start.data(), start.size());
    if (start.starts_with(kByteOrderMark)) start.erase(0, kByteOrderMark.size());
    const bool is_own =
        separator == 0
            ? start.starts_with(R"({"item":")") && start.find(R"(","table":")") != std::string::npos
            : start.starts_with(fmt::format("item{0}table{0}prediction{0}", separator));
    if (start.empty() || is_own) return;
  }
  fail_input(
      "{} exists and is not a file of predictions, so it is not replaced; remove it, or name "
      "another",
      file.string());
}

void write_predictions(const fs::path& file, const std::vector<MeasuredSet>& sets) {
  if (sets.empty()) {
    fail_input(
        "--predictions needs a metric, which names the prediction and the target; add one "
        "with --set 'metrics.NAME={{ type = ..., prediction = ..., target = ... }}'");
  }
  const char separator = separator_for(file);
  const std::vector<PredictionColumn> columns = columns_of(sets);
  std::vector<std::string> titles = {"item", "table"};
  for (const PredictionColumn& column : columns) titles.push_back(column.title);
  std::string text =
      separator == 0 ? "" : prediction_line({}, {titles.begin(), titles.end()}, separator);
  std::set<std::string> written;
  size_t rows = 0;
  for (const MeasuredSet& set : sets) {
    if (!written.insert(set.table).second) continue;
    for (size_t item = 0; item < set.origins.size(); ++item, ++rows) {
      std::vector<PredictionCell> cells;
      cells.emplace_back(set.origins[item].name);
      cells.emplace_back(set.table);
      for (const PredictionColumn& column : columns)
        cells.push_back(column.set->table == set.table ? column.cell(item) : PredictionCell());
      text += prediction_line(titles, cells, separator);
    }
  }
  // Without the mark, Excel reads anything beyond ASCII in the system's old code page.
  if (separator != 0 && std::ranges::any_of(text, [](unsigned char c) { return c >= 0x80; }))
    text.insert(0, kByteOrderMark);
  if (file.has_parent_path()) make_folder(file.parent_path());
  write_file(file, text);
  log::info("Wrote the predictions of {} items to {}", format_count(static_cast<int64_t>(rows)),
            file.string());
}

}  // namespace lockstep
