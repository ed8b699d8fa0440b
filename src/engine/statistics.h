#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "run/checkpoints.h"

namespace lockstep {

/// What injectors such as frequency_bin_normalize measured, by the name of their first output.
using Statistics = std::map<std::string, at::Tensor>;

/// The micro-batches that statistics are measured on.
struct StatisticsSample {
  std::vector<int64_t> indices;  ///< The numbers of this rank's micro-batches.
  std::function<MicroBatch(int64_t index)> micro_batch;
  SumOverMicroBatches sum;
};

/// Measures what the phases' injectors need and `statistics` lacks, each at the first of
/// `step_kinds` at which it runs, and hands the totals to every injector. It is collective if
/// `sample.sum` is.
void complete_statistics(const Recipe& recipe, const Runner& runner,
                         const std::vector<StepInfo>& step_kinds, const StatisticsSample& sample,
                         Statistics& statistics);

/// Hands the totals to an injector.
void give_statistics(const InjectorSpec& spec, const Statistics& statistics);

Statistics read_statistics(const Checkpoint& checkpoint);
/// Returns the statistics under the names that they have in a checkpoint's engine file.
NamedTensors named_statistics(const Statistics& statistics);

}  // namespace lockstep
