#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/files.h"

/// Reads a run's metrics.jsonl, which may be being written. Changes nothing.
namespace lockstep {

struct MetricLine {
  std::string kind;
  int64_t step = 0;
  double time = 0;
  nlohmann::ordered_json fields;  ///< Every field but `kind` and `time`.
};

/// Takes a line, which it may move from, and returns whether to go on.
using MetricLineVisitor = std::function<bool(MetricLine&)>;

// These three skip torn lines. A missing metrics.jsonl counts as empty.

/// Visits the lines in order.
void read_metrics(const fs::path& run, const MetricLineVisitor& visit);
/// Visits the lines from the last to the first, and reads little more than it visits.
void read_metrics_backward(const fs::path& run, const MetricLineVisitor& visit);
/// Visits in order the lines that follow the last training or validation line before `step`, and
/// reads little else.
void read_metrics_from(const fs::path& run, int64_t step, const MetricLineVisitor& visit);

/// Reads a metric, for which the file has null if it is not finite.
double number_or_nan(const nlohmann::ordered_json& value);

struct CurvePoint {
  int64_t step = 0;
  double value = 0;  ///< The value may be NaN.
};

struct History {
  std::vector<MetricLine> last;  ///< The last line of each kind.
  std::optional<MetricLine> best_validation;
  std::vector<CurvePoint> loss;
  std::vector<CurvePoint> validation_loss;
  /// The wall-clock rate over the latest training lines of one job, validations and saves included.
  std::optional<double> steps_per_second;
};

/// The best validation is that of `best_step`; with none, the one with the lowest loss. `watch`
/// sees every line, which spares its owner a second pass.
History read_history(const fs::path& run, std::optional<int64_t> best_step,
                     const std::function<void(const MetricLine&)>& watch = {});

}  // namespace lockstep
