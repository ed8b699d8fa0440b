#pragma once

// These are FloWaveNet's operators. Each is differentiable.

#include <ATen/core/Tensor.h>

#include <utility>

namespace lockstep {

/// Computes tanh(first half) * sigmoid(second half) of sums + addend, both [..., 2 * width].
at::Tensor gated_activation(const at::Tensor& sums, const at::Tensor& addend);

/// Takes [batch, time, channels] to [batch, time, 3 * channels]: the step `dilation` before, the
/// step itself and the one `dilation` after, with zeros beyond the ends.
at::Tensor unfold_taps(const at::Tensor& x, int64_t dilation);

/// With x = (kept, changed) and affine = (log scale, shift), both [batch, 2 * half, time], gives
/// ((changed - shift) / scale, kept) and the log-determinant over the batch, in the type of `x`.
std::pair<at::Tensor, at::Tensor> couple(const at::Tensor& x, const at::Tensor& affine);

/// Applies a transposed convolution with `weight` [1, 1, 3, 2 * factor], and a leaky ReLU. It takes
/// [batch, frames, all bands] to [batch, factor * frames, `bands` from `first_band` on].
at::Tensor upsample_bands(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          int64_t first_band, int64_t bands);

}  // namespace lockstep
