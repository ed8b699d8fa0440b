#pragma once

#include <vector>

#include "engine/runner.h"

namespace lockstep {

/// Throws an `InputError` that names the item if a store's label, in training or in validation, is
/// no class of the scores that a loss compares it with. To learn how many classes those have, it
/// runs the injectors on `samples` samples, and changes nothing. It is not collective.
void check_labels(const Recipe& recipe, const Networks& networks, const Runner& runner,
                  const std::vector<StepInfo>& step_kinds, const Dataset& data, int64_t samples);

}  // namespace lockstep
