#pragma once

#include <memory>
#include <vector>

#include "core/registry.h"
#include "core/tensor/value.h"
#include "optim/gate.h"

namespace lockstep {

/// Updates parameters, which it shares with their networks, in place. Nothing here is collective.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// One contiguous gradient a parameter, which it may overwrite. A parameter whose gradient is
  /// undefined is left alone, and so is everything when the gate says to skip.
  virtual void step(const std::vector<at::Tensor>& gradients, double lr,
                    const UpdateGate& gate) = 0;

  /// Its own tensors, named PARAMETER.WHAT as in torch.optim. Loading writes into them.
  virtual NamedTensors state() const = 0;
};

/// An optimiser's type and options.
class OptimizerType : public Component {
 public:
  virtual std::unique_ptr<Optimizer> build(const NamedTensors& parameters) const = 0;
  /// The rate before any schedule.
  virtual double base_lr() const = 0;
  /// How many copies of the parameters its state takes.
  virtual int64_t state_copies() const = 0;

  static Registry<OptimizerType>& registry();
};

}  // namespace lockstep
