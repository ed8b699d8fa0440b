#pragma once

#include <vector>

#include "optim/flat_state.h"

namespace lockstep {

/// `RuleSettings` for every parameter at once: float64 [parameters] on their device.
struct DeviceSettings {
  Rule rule;
  std::array<at::Tensor, kHyperCount> hyper;
  at::Tensor gradient_scale;
  at::Tensor l2;
  at::Tensor decay;
  double dampening;
  bool nesterov;
  at::Tensor count;
};

/// Passes over an optimiser's arrays in ATen's operators. Each works on many parameters at once, as
/// rows of the flat buffers, so that the kernels launched do not grow with their number. An
/// undefined or empty gradient reads as zeros.
class DevicePasses {
 public:
  /// `state` must outlive it. A run of parameters closes once it has `run_elements`.
  DevicePasses(const FlatState& state, int64_t run_elements);

  /// Updates the parameters for which `active`, boolean [parameters], is set.
  void update(const DeviceSettings& settings, const std::vector<at::Tensor>& gradients,
              const at::Tensor& active) const;
  /// Returns each gradient times its last update's derivatives: float64 [parameters, kHyperCount].
  at::Tensor hypergradient_terms(const DeviceSettings& settings,
                                 const std::vector<at::Tensor>& gradients) const;

 private:
  struct Run {
    size_t begin;
    size_t end;
    at::Tensor lengths;  // The rows of each of its parameters.
    at::Tensor owners;   // The parameter of each of its rows.
  };
  struct RunSettings;

  /// The parts of `rows` that stand for `tensors`, and those tensors.
  std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>> match(
      const Run& run, const at::Tensor& rows, const std::vector<at::Tensor>& tensors) const;
  at::Tensor gather(const Run& run, const std::vector<at::Tensor>& tensors) const;
  RuleState<at::Tensor> arrays_of(const Run& run) const;

  const FlatState& state_;
  std::vector<Run> runs_;
};

}  // namespace lockstep
