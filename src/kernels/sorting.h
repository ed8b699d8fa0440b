#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

/// Sorts each channel of each sample of [B, C, ...] over all its positions, in rising order with
/// NaN last. The result has the same shape and at least float32, and is differentiable. Equal
/// values are ranked in a fixed way that depends on their channel's values alone.
at::Tensor sort_channels(const at::Tensor& given);

}  // namespace lockstep
