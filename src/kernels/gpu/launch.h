#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/gpu/kernel.h"

namespace lockstep::gpu {

/// Runs `kernel` where `like` lies, in float64 if it has that type and otherwise in float32. On the
/// CPU a slow emulation goes through the same blocks, warps and lanes, and checks every index.
void launch(const Kernel& kernel, const at::Tensor& like);

/// Returns `tensor` itself if `as_array` takes it, or else a contiguous copy.
at::Tensor with_plain_rows(const at::Tensor& tensor);

/// Views `tensor` as rows of its last dimension, or as absent if it is undefined. The view does
/// not keep the tensor alive.
Array as_array(const at::Tensor& tensor);

/// Allocates uninitialised memory of the type in which a kernel computes on `like`.
at::Tensor empty_sums(at::IntArrayRef shape, const at::Tensor& like);

/// Backward passes call this, since autograd cannot see into their kernels.
void refuse_second_derivative();

}  // namespace lockstep::gpu
