#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "engine/gradients.h"
#include "optim/gradient_check.h"
#include "optim/loss_scale.h"

namespace lockstep {

/// Takes one phase from its losses to its updated parameters. Its arguments must outlive it.
class PhaseOptimizer {
 public:
  /// Only the networks that the phase trains may require gradients.
  PhaseOptimizer(const RunOptions& run, const PhaseSpec& phase, const Networks& networks,
                 Communicator& comm);

  const NamedTensors& leaves() const { return gradients_.leaves(); }
  const NamedTensors& parameters() const { return gradients_.parameters(); }
  /// The loss scale of fp16 training; undefined in other precisions.
  at::Tensor loss_scale() const { return loss_scale_ ? loss_scale_->value() : at::Tensor(); }

  /// Accumulates one local micro-batch's gradients. The last call of a step is collective.
  void backward(const at::Tensor& loss, const Reducer::Tap& tap = {});
  /// Shows `tap` the gradients that `backward` would, and accumulates nothing.
  void probe(const at::Tensor& loss, const Reducer::Tap& tap) {
    gradients_.probe(scaled(loss), tap);
  }
  /// Collective. Waits for the all-reduce, and returns each parameter's mean gradient.
  std::vector<at::Tensor> finish_all_reduce() { return gradients_.finish(); }
  /// Collective. Forgets the accumulated gradients, in place of `finish_all_reduce`.
  void drop_gradients() { gradients_.finish(); }
  /// Collective. Finds the gradients' norm, whether it is finite, and how `step` must clip them,
  /// and does the optimiser's shared work. It changes no state.
  GradientCheck prepare(const std::vector<at::Tensor>& gradients);
  /// Collective. Updates the parameters unless `check.skip`. `factor` scales the learning rate.
  void step(const std::vector<at::Tensor>& gradients, double factor, const GradientCheck& check);
  /// Waits for the device, and returns the rates to log if there was a step since the last call.
  std::map<std::string, double> take_rates();

  /// Returns the tensors to checkpoint, not copies. Other ranks' shards are on the meta device.
  NamedTensors state() const;
  /// Collective. Returns `state()`, which on rank 0 has copies of the other ranks' shards.
  NamedTensors gather_state() const;
  /// Loads the state, as `Optimizer::load` does, and the loss scale.
  void load(const SafetensorsFile& file, StateSource source);

 private:
  OptimizerShard shard() const;
  at::Tensor scaled(const at::Tensor& loss) const;
  void report_unused(const std::vector<at::Tensor>& gradients);
  void broadcast_parameters(const std::vector<at::Tensor>& gradients) const;

  const PhaseSpec& phase_;
  Communicator& comm_;
  PhaseGradients gradients_;
  OptimizerShard shard_;
  std::unique_ptr<Optimizer> optimizer_;
  std::optional<LossScale> loss_scale_;
  std::optional<double> unreported_factor_;
  std::set<std::string> reported_unused_;
  bool backward_has_worked_ = false;
};

}  // namespace lockstep
