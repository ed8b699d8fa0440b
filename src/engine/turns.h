#pragma once

#include <functional>

#include "comm/communicator.h"
#include "recipe/recipe.h"

namespace lockstep {

/// Collective, unless `comm` is null. Runs `action`, which in a recipe with Python may download a
/// model. So there it runs on rank 0, then on one rank of each other host, and then on the rest.
void in_turns(const Recipe& recipe, Communicator* comm, const std::function<void()>& action);

/// Collective, unless `comm` is null. Waits for all ranks to finish work that may take far longer
/// than a step.
void await_start_up(const Recipe& recipe, Communicator* comm);

}  // namespace lockstep
