#pragma once

// This file decides which implementation of an operator runs. See docs/kernels.md.

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace lockstep {

/// An operator that has no kernel for the chosen backend runs its ATen reference.
enum class Backend : uint8_t { kAten, kCpu, kCuda };

/// Chooses the backend for an operator on `tensor`. The CPU kernels take only float32 and float64
/// CPU tensors, and never run under autocast.
Backend backend_for(const at::Tensor& tensor);

/// Returns the environment's LOCKSTEP_KERNELS, or "auto". An unknown value is an `InputError`.
///
///   auto   the CPU kernels on the CPU, and ATen's operators on a GPU
///   aten   ATen's operators everywhere
///   cuda   the CUDA kernels, which are emulated on the CPU
std::string kernel_choice();

/// Turns the CPU kernels off for the whole process, as `run.tuned = false` asks, or on again.
void allow_cpu_kernels(bool allowed);

/// Whether our matrix products beat ATen's. MKL is as fast on Intel's processors, and on AMD's it
/// can take twice as long.
bool own_products_win();
/// Whether they do where they also save passes over memory, as in attention and in a large linear
/// layer. That adds Intel's processors from Ice Lake on, which brought AVX-512 VBMI2.
bool own_fused_products_win();

/// Returns the chosen instruction set's loops for the type of a float32 or float64 CPU tensor.
const kernels::Kernels& cpu_kernels(const at::Tensor& tensor);

/// Lists the kernel sets that this processor runs, slowest first. ATEN_CPU_CAPABILITY limits them,
/// as it does LibTorch's own.
std::vector<const kernels::KernelSet*> usable_kernel_sets();

/// Views a 2-D tensor with contiguous rows as a matrix, which is absent if the tensor is undefined.
kernels::Matrix as_matrix(const at::Tensor& tensor);
/// Views rows [begin, end) of a 2-D tensor with contiguous rows as a matrix.
kernels::Matrix as_matrix(const at::Tensor& tensor, int64_t begin, int64_t end);
/// Returns the address of `tensor[index]`, or null if the tensor is undefined.
void* address_of(const at::Tensor& tensor, int64_t index = 0);

struct KernelSetting {
  const kernels::KernelSet* cpu = nullptr;  ///< Null turns the CPU kernels off.
  bool cuda = false;
};

/// Lets a test replace LOCKSTEP_KERNELS on every thread while this object lives. Overrides nest.
class KernelOverride {
 public:
  /// Selects the CPU kernels of `set`, or ATen's operators if it is null.
  explicit KernelOverride(const kernels::KernelSet* set);
  explicit KernelOverride(const std::string& choice);
  explicit KernelOverride(std::nullptr_t) : KernelOverride(std::string("aten")) {}
  KernelOverride(const KernelOverride&) = delete;
  KernelOverride& operator=(const KernelOverride&) = delete;
  ~KernelOverride();

 private:
  KernelSetting setting_;
  const KernelSetting* previous_;
};

}  // namespace lockstep
