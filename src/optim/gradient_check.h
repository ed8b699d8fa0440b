#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <vector>

namespace lockstep {

/// Collective. Adds a float64 tensor over the ranks, in place, without waiting for its device. Each
/// element is zero on all ranks but one, so the result is exact.
using SumOverRanks = std::function<void(const at::Tensor&)>;

/// What the reduced gradient says about one update, as tensors on its device, so that acting on
/// them needs no trip to the host. Every rank holds the same values, and so decides the same.
struct GradientCheck {
  at::Tensor norm;  ///< Float64: the L2 norm of all gradients, before clipping.
  /// Float64: what the gradients are to be multiplied by. It undoes the loss scale, and clips by
  /// min(1, clip_norm / (norm + 1e-6)).
  at::Tensor scale;
  at::Tensor skip;     ///< Boolean: some gradient is not finite.
  at::Tensor squares;  ///< Float64 [gradients]: each one's sum of squares, as it was given.
};

/// `gradients` are contiguous; undefined ones are left out. Sums run in the order given.
/// `loss_scale` is the scalar that the loss was multiplied by, if any. With `sum`, each gradient is
/// empty on all ranks but one.
GradientCheck check_gradients(const std::vector<at::Tensor>& gradients,
                              std::optional<double> clip_norm, at::Device device,
                              const at::Tensor& loss_scale = {}, const SumOverRanks& sum = {});

}  // namespace lockstep
