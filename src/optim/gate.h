#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace lockstep {

/// What the reduced gradient says about one update, as scalars on its device, so that acting on
/// them needs no trip to the host. Every rank holds the same gradient, and so decides the same.
struct UpdateGate {
  at::Tensor norm;   ///< Float64: the L2 norm of all gradients, before clipping.
  at::Tensor scale;  ///< Float64: min(1, clip_norm / (norm + 1e-6)), or 1 with no clipping.
  at::Tensor skip;   ///< Boolean: some gradient is not finite.
};

/// `gradients` are contiguous; undefined ones are left out. Sums run in the order given.
UpdateGate gate_update(const std::vector<at::Tensor>& gradients, std::optional<double> clip_norm,
                       at::Device device);

}  // namespace lockstep
