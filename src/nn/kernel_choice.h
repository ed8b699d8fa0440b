#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "nn/kernels/kernels.h"

namespace lockstep {

/// The kernel sets that this processor runs, slowest first. ATEN_CPU_CAPABILITY limits them, as it
/// does LibTorch's own.
std::vector<const kernels::KernelSet*> usable_kernel_sets();

/// Whether a layer should run its fused kernels on `tensor`. If not (on a GPU, in half precision,
/// under autocast) it composes the same function from ATen's operators.
bool use_fused_kernels(const at::Tensor& tensor);

/// The loops for the type of a float32 or float64 CPU tensor.
const kernels::Kernels& kernels_for(const at::Tensor& tensor);

/// A two-dimensional tensor whose rows are contiguous; absent if it is undefined.
kernels::Matrix as_matrix(const at::Tensor& tensor);
/// Rows [begin, end) of it.
kernels::Matrix as_matrix(const at::Tensor& tensor, int64_t begin, int64_t end);

/// While it lives, every thread uses `set`, or ATen's operators if that is null. For tests.
class KernelOverride {
 public:
  explicit KernelOverride(const kernels::KernelSet* set);
  KernelOverride(const KernelOverride&) = delete;
  KernelOverride& operator=(const KernelOverride&) = delete;
  ~KernelOverride();

 private:
  const kernels::KernelSet* previous_;
};

}  // namespace lockstep
