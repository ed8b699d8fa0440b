#pragma once

#include <vector>

#include "optim/optimizer.h"

namespace lockstep {

/// An optimiser's arrays, in flat buffers beside the parameters, and the passes over them. Each
/// pass takes one gradient and one `RuleSettings` a parameter, and leaves out undefined gradients.
class FlatState {
 public:
  FlatState(const OptimizerType& type, const NamedTensors& parameters);

  /// Each one's number of updates: float32 scalars, as torch.optim keeps them. They are on the
  /// parameters' device if `gates_on_device`, and otherwise on the CPU.
  const std::vector<at::Tensor>& counts() const { return counts_; }
  NamedTensors named() const;

  void update(const std::vector<RuleSettings>& settings, const std::vector<at::Tensor>& gradients);
  /// For each parameter, its gradient times the slopes of its last update.
  std::vector<Slopes<double>> slope_products(const std::vector<RuleSettings>& settings,
                                             const std::vector<at::Tensor>& gradients) const;

  /// Plain Adam off the CPU has LibTorch's fused kernel, which reads the gate where it is.
  bool gates_on_device() const { return gates_on_device_; }
  /// That kernel. It counts the updates itself, and ignores the settings' count and scale.
  void update_gated(const std::vector<RuleSettings>& settings,
                    const std::vector<at::Tensor>& gradients, const UpdateGate& gate);

 private:
  RuleState<at::Tensor> arrays_of(size_t index, bool zeros_for_absent) const;

  RuleState<std::string> array_names_;
  std::vector<std::string> names_;
  RuleState<std::vector<at::Tensor>> arrays_;
  std::vector<at::Tensor> counts_;
  bool with_aten_;
  bool gates_on_device_;
};

}  // namespace lockstep
