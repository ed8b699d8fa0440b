#pragma once

#include <functional>
#include <optional>

#include "core/tensor/value.h"

namespace lockstep {

/// Runs a network's `call` under autocast to `half` on `device`, or plainly if there is no `half`.
/// Its results come back in float32, so every injector and loss works in that: the STFTs, the
/// sorts, a denoiser's preconditioning and each sum over a batch.
Values call_in_precision(std::optional<at::ScalarType> half, at::Device device,
                         const std::function<Values()>& call);

}  // namespace lockstep
