#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// Note [gradients in place]. A backward kernel that takes its output from `gradient_buffer` writes
// straight into the reducer's bucket, which saves an allocation and a pass over the gradient. The
// reducer recognises its own memory when autograd delivers it. All three are thread-safe.

/// Returns uninitialised contiguous memory in `leaf`'s shape, for a kernel to fill with the whole
/// gradient and return to autograd: the offered buffer the first time, otherwise a new one.
at::Tensor gradient_buffer(const at::Tensor& leaf);

/// Offers `buffer`, whose contents may be overwritten, for the next backward pass.
void offer_gradient_buffer(const at::Tensor& leaf, const at::Tensor& buffer);
/// Takes back every offer that no kernel took.
void withdraw_gradient_buffers();

}  // namespace lockstep
