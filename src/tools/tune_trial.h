#pragma once

#include <string>
#include <vector>

#include "comm/communicator.h"
#include "recipe/recipe.h"

namespace lockstep {

/// What a short spell of training showed. It is the same on all ranks.
struct Trial {
  double rate = 0;  ///< Samples a second.
  int64_t threads = 1;
  int64_t loader_threads = 1;
  /// How many times its peak memory so far would fit, on the rank that has least to spare.
  double headroom = 1;
};

/// Collective. Trains from the first step with the real loader, on the device that `comm` has, and
/// times at least one step after a warm-up. It takes about `seconds`, if steps are short enough.
Trial run_trial(Recipe recipe, double seconds, Communicator& comm);

}  // namespace lockstep
