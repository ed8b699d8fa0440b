// Lays out the results of `lockstep eval` for a terminal.

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/text.h"
#include "tools/eval.h"

namespace lockstep {
namespace {

using ShownJson = nlohmann::ordered_json;
using TextRows = std::vector<std::vector<std::string>>;

constexpr size_t kMostClassesShown = 30;
constexpr size_t kWidestMatrix = 20;
constexpr size_t kConfusionsShown = 10;

// The first `left` columns are aligned to the left, and the others to the right.
std::string aligned_rows(const TextRows& rows, size_t left) {
  const auto width_of = [](const std::string& text) {
    return static_cast<size_t>(
        std::ranges::count_if(text, [](unsigned char c) { return (c & 0xC0U) != 0x80U; }));
  };
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - width_of(row[i]), ' ');
      text += "  " + (i < left ? row[i] + gap : gap + row[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string shown_value(double value) {
  return value != 0 && std::abs(value) < 1e-3 ? fmt::format("{:.3e}", value)
                                              : fmt::format("{:.4f}", value);
}

std::string shown_cell(const ShownJson& cell) {
  if (cell.is_string()) return printable(cell.get<std::string>());
  if (cell.is_number_integer()) return format_count(cell.get<int64_t>());
  return cell.is_number() ? fmt::format("{:.4f}", cell.get<double>()) : "-";
}

std::string class_table(const ShownJson& classes) {
  std::vector<ShownJson> shown(classes.begin(), classes.end());
  std::string heading;
  if (shown.size() > kMostClassesShown) {
    std::ranges::stable_sort(shown, {}, [](const ShownJson& row) {
      return row.back().is_number() && row["support"] != 0 ? row.back().get<double>() : INFINITY;
    });
    heading = fmt::format("  The worst {} of {} classes; --json has all.\n", kMostClassesShown,
                          shown.size());
    shown.resize(kMostClassesShown);
  }
  TextRows rows(1);
  for (const auto& column : shown[0].items()) rows[0].push_back(column.key());
  for (const ShownJson& row : shown) {
    rows.emplace_back();
    for (const ShownJson& cell : row) rows.back().push_back(shown_cell(cell));
  }
  return heading + aligned_rows(rows, 1);
}

std::string confusion_matrix(const ShownJson& results) {
  TextRows rows = {{""}};
  const ShownJson& matrix = results["confusion"];
  for (size_t i = 0; i < matrix.size(); ++i) {
    const std::string name = shown_cell(results["rows"][i]["class"]);
    rows[0].push_back(name);
    rows.push_back({name});
    for (const ShownJson& count : matrix[i])
      rows.back().push_back(count == 0 ? "." : shown_cell(count));
  }
  return "\n  Each row is a target, and each column a prediction.\n" + aligned_rows(rows, 1);
}

std::string commonest_confusions(const ShownJson& results) {
  std::vector<std::tuple<int64_t, size_t, size_t>> cells;  // The counts are negated, to sort them.
  const auto add = [&](size_t target, size_t predicted, int64_t count) {
    if (target != predicted && count > 0) cells.emplace_back(-count, target, predicted);
  };
  if (results.contains("confusion")) {
    const ShownJson& matrix = results["confusion"];
    for (size_t i = 0; i < matrix.size(); ++i) {
      for (size_t j = 0; j < matrix.size(); ++j) add(i, j, matrix[i][j]);
    }
  } else if (results.contains("confusion_cells")) {
    for (const ShownJson& cell : results["confusion_cells"]) add(cell[0], cell[1], cell[2]);
  }
  if (cells.empty()) return "";
  std::ranges::sort(cells);
  cells.resize(std::min(cells.size(), kConfusionsShown));
  TextRows rows = {{"target", "taken for", "times"}};
  for (const auto& [count, target, predicted] : cells) {
    rows.push_back({shown_cell(results["rows"][target]["class"]),
                    shown_cell(results["rows"][predicted]["class"]), format_count(-count)});
  }
  return '\n' + aligned_rows(rows, 2);
}

// Metrics that make the same decisions share one table.
std::string class_sections(const ShownJson& classes) {
  std::vector<std::pair<std::string, const ShownJson*>> sections;
  for (auto entry = classes.begin(); entry != classes.end(); ++entry) {
    const auto same = std::ranges::find_if(
        sections, [&](const auto& section) { return *section.second == *entry; });
    if (same != sections.end()) {
      same->first += ", " + entry.key();
    } else if (!entry->at("rows").empty()) {
      sections.emplace_back(entry.key(), &*entry);
    }
  }
  std::string text;
  for (const auto& [keys, results] : sections) {
    const bool fits = results->contains("confusion") && results->at("rows").size() <= kWidestMatrix;
    text += fmt::format("\nBy class, for {}:\n{}{}", keys, class_table(results->at("rows")),
                        fits ? confusion_matrix(*results) : commonest_confusions(*results));
  }
  return text;
}

}  // namespace

std::string evaluation_text(const Evaluation& evaluation) {
  const ShownJson json = ShownJson::parse(evaluation.json);
  std::string text = shown_cell(json["items"]) + " items";
  if (json["left_out"] != 0) text += fmt::format(" ({} left out)", shown_cell(json["left_out"]));
  if (json.contains("checkpoint")) {
    const ShownJson weights = json.value("weights", ShownJson::object());
    text += fmt::format(", with the {} weights of {}",
                        std::count(weights.begin(), weights.end(), "ema") > 0 ? "averaged" : "raw",
                        shown_cell(json["checkpoint"]));
  }
  TextRows rows = {{"", "value"}};
  const ShownJson& intervals = json["intervals"];
  if (!intervals.empty())
    rows[0].push_back(fmt::format("{:g}% interval", 100 * json["confidence"].get<double>()));
  const auto bound = [](const ShownJson& x) {
    return shown_value(x.is_number() ? x.get<double>() : INFINITY);
  };
  for (const auto& [key, value] : evaluation.values) {
    rows.push_back({printable(key), shown_value(value)});
    if (intervals.contains(key))
      rows.back().push_back(bound(intervals[key]["low"]) + " to " + bound(intervals[key]["high"]));
  }
  return text + "\n\n" + aligned_rows(rows, 1) + class_sections(json["classes"]);
}

}  // namespace lockstep
