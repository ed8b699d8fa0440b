#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "config/node.h"
#include "tools/curve.h"

/// Sets runs side by side, for `inspect` and `report`. It changes nothing, and runs no recipe's
/// code.
namespace lockstep {

struct ComparedRun {
  fs::path folder;
  std::string name;                ///< The shortest ends of the folders that tell them apart.
  nlohmann::ordered_json summary;  ///< What `inspect --json` says of this run alone.
  Node recipe;                     ///< It has its defaults filled in, where that is possible.
};

/// One key of the recipes, with its value in each run that has it. Addresses have no credentials.
struct ComparedSetting {
  std::string key;
  std::vector<std::optional<Node>> values;
};

struct Comparison {
  std::vector<ComparedRun> runs;
  std::vector<ComparedSetting> differences;
  std::vector<ComparedSetting> shared;  ///< What some run sets, and all have alike.
};

/// Throws an `InputError` if a folder is no run's, or is named twice. `watch` sees every line of
/// the metrics, with its run's place in `folders`.
Comparison compare_runs(const std::vector<fs::path>& folders, bool verify,
                        const std::function<void(size_t, const MetricLine&)>& watch = {});

/// Some rows of a table that has a column for each run. An empty cell has no value.
struct TableSection {
  struct Row {
    std::string label;
    std::vector<std::string> cells;
  };
  std::string title;
  std::vector<Row> rows;
};

/// Returns the runs' states, and their last and best metrics.
std::vector<TableSection> result_sections(const Comparison& comparison);
TableSection settings_section(const std::string& title,
                              const std::vector<ComparedSetting>& settings);

std::string comparison_text(const Comparison& comparison, const TextStyle& style);
std::string comparison_json(const Comparison& comparison);

}  // namespace lockstep
