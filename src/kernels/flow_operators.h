#pragma once

// FloWaveNet's element-wise and row-wise work, wherever its fused CPU kernels do not run. Each is
// differentiable: a device kernel if `use_device_kernels`, and otherwise ATen's operators.

#include <ATen/core/Tensor.h>

#include <utility>

namespace lockstep::device {

/// tanh(first half) * sigmoid(second half) of sums + addend, both [..., 2 * width].
at::Tensor gate(const at::Tensor& sums, const at::Tensor& addend);

/// [batch, time, channels] to [batch, time, 3 * channels]: the step `dilation` before, the step
/// itself and the one `dilation` after, with zeros beyond the ends.
at::Tensor unfold_taps(const at::Tensor& x, int64_t dilation);

/// With x = (kept, changed) and affine = (log scale, shift), both [batch, 2 * half, time], gives
/// ((changed - shift) / scale, kept) and the log-determinant over the batch, in the type of `x`.
std::pair<at::Tensor, at::Tensor> couple(const at::Tensor& x, const at::Tensor& affine);

}  // namespace lockstep::device
