#pragma once

#include <map>
#include <string>

#include "comm/communicator.h"
#include "engine/runner.h"

namespace lockstep {

/// Returns the settings for validation's micro-batch `index` after `steps_done` steps. Conditions
/// are judged as in the last step, and random draws ignore the step.
Pass validation_pass(const Recipe& recipe, int64_t steps_done, int64_t index, int64_t samples);

/// Collective. Runs every phase over every held-out sample once, changing nothing, and gives each
/// metric's total sum over its total count, under its name in metrics.jsonl. The result is empty if
/// nothing is held out.
std::map<std::string, double> validate(const Recipe& recipe, const Dataset& data,
                                       const Runner& runner, Communicator& comm,
                                       int64_t steps_done);

}  // namespace lockstep
