#pragma once

#include <string>

#include "pipeline/context.h"
#include "recipe/phase.h"

namespace lockstep {

/// Watches one micro-batch's forward pass, as PyTorch's forward hooks do. Training has none.
class PassObserver {
 public:
  virtual ~PassObserver() = default;
  virtual void before_call(const NetworkCall& /*call*/, const Values& /*arguments*/) {}
  virtual void after_injector(const InjectorSpec& /*spec*/, const State& /*state*/) {}
  virtual void after_metric(const std::string& /*name*/, const at::Tensor& /*value*/) {}
};

/// Watches a whole training step, for `lockstep replay`.
class StepObserver : public PassObserver {
 public:
  /// Announces this rank's micro-batch `index`. `state` stays valid until its backward pass.
  virtual void start_micro_batch(size_t index, const PhaseSpec& phase, const State& state) = 0;
  /// Shows the leaves that get gradients.
  virtual void before_backward(const NamedTensors& leaves) = 0;
};

}  // namespace lockstep
