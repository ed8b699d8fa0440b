#pragma once

#include <string>
#include <vector>

#include "engine/metric_gatherer.h"

namespace lockstep {

/// Returns the JSON of a run's worst/step-N.json, which docs/evaluation.md describes. It is empty
/// if no metric scores single items.
std::string describe_worst_items(const std::vector<MeasuredSet>& sets, int64_t step);

}  // namespace lockstep
