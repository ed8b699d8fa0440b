#pragma once

#include "pipeline/injector.h"

namespace lockstep {

/// A term of a phase's objective. The engine applies its weight and its gates.
class Loss : public Operation {
 public:
  /// A scalar, unweighted. A key that holds a list gives the sum over its elements.
  virtual at::Tensor compute(const State& state, const Context& context) const = 0;

  static Registry<Loss>& registry();
};

}  // namespace lockstep
