#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace lockstep {

/// The kernel sets that this processor runs, slowest first. ATEN_CPU_CAPABILITY limits them, as it
/// does LibTorch's own.
std::vector<const kernels::KernelSet*> usable_kernel_sets();

/// The environment's LOCKSTEP_KERNELS, or "auto"; any other value is an `InputError`:
///
///   auto   the fused CPU kernels on the CPU, and ATen's operators on a GPU
///   aten   ATen's operators everywhere
///   cuda   the device kernels: on a GPU, or through their stand-in on the CPU
std::string kernel_choice();

/// Whether a layer should run its fused CPU kernels on `tensor`. If not (on a GPU, in half
/// precision, under autocast) it composes the same function from ATen's and nn/device's operators.
bool use_fused_kernels(const at::Tensor& tensor);

/// Whether nn/device's operators run kernels of their own.
bool use_device_kernels();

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
  /// As if LOCKSTEP_KERNELS were `choice`.
  explicit KernelOverride(const std::string& choice);
  explicit KernelOverride(std::nullptr_t) : KernelOverride(std::string("aten")) {}
  KernelOverride(const KernelOverride&) = delete;
  KernelOverride& operator=(const KernelOverride&) = delete;
  ~KernelOverride();

 private:
  const kernels::KernelSet* previous_set_;
  bool previous_device_kernels_;
};

}  // namespace lockstep
