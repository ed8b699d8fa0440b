#pragma once

#include <cstdint>

#include "core/registry.h"

namespace lockstep {

/// Scales an optimiser's rate. A pure function of the step, so there is nothing to checkpoint.
class Schedule : public Component {
 public:
  /// The rate at `step`, counted from 0, of an optimiser whose own rate is `base`.
  virtual double rate(double base, int64_t step) const = 0;

  static Registry<Schedule>& registry();
};

}  // namespace lockstep
