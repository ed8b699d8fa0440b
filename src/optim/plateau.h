#pragma once

#include <cstdint>
#include <optional>

namespace lockstep {

/// What a plateau schedule remembers. The engine keeps it, in the checkpoints too.
struct PlateauState {
  double factor = 1;
  std::optional<double> best;
  int64_t stale = 0;    ///< Validations since the best.
  int64_t resting = 0;  ///< Validations left in the cooldown.
};

}  // namespace lockstep
