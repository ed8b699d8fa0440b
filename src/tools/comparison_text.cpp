// This file lays a comparison out: as sections of a table, as text and as JSON.
#include <algorithm>
#include <cmath>
#include <set>

#include "core/text.h"
#include "core/utf8.h"
#include "tools/comparison.h"
#include "tools/summary_text.h"

namespace lockstep {
namespace {

using ComparedJson = nlohmann::ordered_json;

TableSection state_section(const Comparison& comparison) {
  TableSection section{"", {{"status", {}}, {"step", {}}, {"steps/s", {}}}};
  for (const ComparedRun& run : comparison.runs) {
    const ComparedJson& summary = run.summary;
    const bool early = summary.value("stopped_early", false);
    section.rows[0].cells.push_back(summary.at("status").get<std::string>() +
                                    (early ? " early" : ""));
    std::string step = format_count(summary.at("step").get<int64_t>());
    if (summary.at("steps").is_number())
      step += " of " + format_count(summary.at("steps").get<int64_t>());
    section.rows[1].cells.push_back(step);
    const double rate = summary.value("steps_per_second", 0.0);
    section.rows[2].cells.push_back(rate > 0 ? fmt::format("{:.{}f}", rate, rate < 1 ? 3 : 1) : "");
  }
  return section;
}

// Has a row for each key of the summaries' `line`, or for those of `only`, if it names any.
TableSection metrics_section(const Comparison& comparison, const std::string& title,
                             const char* line, const std::set<std::string>& only = {}) {
  TableSection section{title, {}};
  for (size_t i = 0; i < comparison.runs.size(); ++i) {
    const ComparedJson fields = comparison.runs[i].summary.value(line, ComparedJson::object());
    for (const auto& [name, value] : fields.items()) {
      if (!only.empty() && !only.contains(name)) continue;
      auto row = std::ranges::find(section.rows, name, &TableSection::Row::label);
      if (row == section.rows.end())
        row = section.rows.insert(row, {name, std::vector<std::string>(comparison.runs.size())});
      row->cells[i] =
          name == "step" ? format_count(value.get<int64_t>()) : metric_text(name, value);
    }
  }
  return section;
}

// Each run may have chosen its best step by another metric.
TableSection::Row choice_of_best(const Comparison& comparison) {
  TableSection::Row row{"chosen by", {}};
  for (const ComparedRun& run : comparison.runs) {
    std::string metric = run.summary.contains("best_validation") ? "validation/loss" : "";
    const ComparedJson best = run.summary.value("best", ComparedJson::object());
    for (const auto& [name, value] : best.items()) {
      if (name != "step") metric = name;
    }
    row.cells.push_back(metric);
  }
  return row;
}

std::vector<std::string> pieces_of_cell(std::string_view text, size_t width) {
  std::vector<std::string> pieces(1);
  for (size_t count = 0; !text.empty(); ++count) {
    if (count > 0 && count % width == 0) pieces.emplace_back();
    const size_t size = std::max<size_t>(utf8_length(text), 1);
    pieces.back() += text.substr(0, size);
    text.remove_prefix(size);
  }
  return pieces;
}

ComparedJson json_of_setting(const Node& node) {
  if (const auto* text = node.as<std::string>()) return *text;
  if (const auto* flag = node.as<bool>()) return *flag;
  if (const auto* whole = node.as<int64_t>()) return *whole;
  if (const auto* real = node.as<double>(); real != nullptr && std::isfinite(*real)) return *real;
  const auto* items = node.as<Node::Array>();
  if (items == nullptr) return node.text();
  ComparedJson list = ComparedJson::array();
  for (const Node& item : *items) list.push_back(json_of_setting(item));
  return list;
}

}  // namespace

std::vector<TableSection> result_sections(const Comparison& comparison) {
  TableSection best = metrics_section(comparison, "best validation", "best_validation");
  if (!best.rows.empty()) best.rows.insert(best.rows.begin(), choice_of_best(comparison));
  std::vector<TableSection> sections = {
      state_section(comparison),
      metrics_section(comparison, "last training line", "last_train", {"loss"}),
      metrics_section(comparison, "last validation", "last_validation"), best};
  std::erase_if(sections, [](const TableSection& section) { return section.rows.empty(); });
  return sections;
}

TableSection settings_section(const std::string& title,
                              const std::vector<ComparedSetting>& settings) {
  TableSection section{title, {}};
  for (const ComparedSetting& setting : settings) {
    std::vector<std::string> cells;
    for (const std::optional<Node>& value : setting.values)
      cells.push_back(value ? value->text() : "");
    section.rows.push_back({setting.key, std::move(cells)});
  }
  return section;
}

std::string comparison_text(const Comparison& comparison, const TextStyle& style) {
  // A long value goes on in the next line, since what differs may be anywhere in it.
  constexpr size_t kWidestCell = 48;
  std::vector<std::vector<std::string>> lines;
  const auto add = [&](const std::string& label, const std::vector<std::string>& cells) {
    const size_t first = lines.size();
    lines.push_back({showable(printable(label), style)});
    for (size_t column = 0; column < cells.size(); ++column) {
      const std::string cell =
          cells[column].empty() ? "-" : showable(printable(cells[column]), style);
      size_t line = first;
      for (std::string& piece : pieces_of_cell(cell, kWidestCell)) {
        if (line == lines.size()) lines.emplace_back();
        lines[line].resize(column + 2);
        lines[line++].back() = std::move(piece);
      }
    }
  };
  std::vector<std::string> names;
  for (const ComparedRun& run : comparison.runs) names.push_back(run.name);
  add("run", names);
  std::vector<TableSection> sections = result_sections(comparison);
  const char* title = comparison.differences.empty() ? "same recipes" : "recipes differ in";
  sections.insert(sections.begin() + 1, settings_section(title, comparison.differences));
  for (const TableSection& section : sections) {
    if (!section.title.empty()) lines.insert(lines.end(), {{}, {section.title}});
    for (const auto& row : section.rows)
      add((section.title.empty() ? "" : "  ") + row.label, row.cells);
  }
  std::vector<size_t> widths(names.size() + 1);
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i)
      widths[i] = std::max(widths[i], pieces_of_cell(line[i], 1).size());
  }
  std::string text;
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i)
      text += i + 1 == line.size() ? line[i] : fmt::format("{:<{}}  ", line[i], widths[i]);
    text += '\n';
  }
  return text;
}

std::string comparison_json(const Comparison& comparison) {
  ComparedJson json = {{"kind", "comparison"},
                       {"runs", ComparedJson::array()},
                       {"differences", ComparedJson::object()}};
  for (const ComparedRun& run : comparison.runs) {
    ComparedJson entry = {{"name", run.name}, {"path", run.folder.string()}};
    entry.update(run.summary);
    json["runs"].push_back(std::move(entry));
  }
  for (const ComparedSetting& setting : comparison.differences) {
    for (const std::optional<Node>& value : setting.values)
      json["differences"][setting.key].push_back(value ? json_of_setting(*value) : ComparedJson());
  }
  return json.dump(2, ' ', true, ComparedJson::error_handler_t::replace) + '\n';
}

}  // namespace lockstep
