#include "nn/kernel_choice.h"

#include <ATen/Version.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <string>

namespace lockstep {
namespace {

std::atomic<const kernels::KernelSet*>& chosen_kernel_set() {
  static std::atomic set = usable_kernel_sets().back();
  return set;
}

bool kernels_can_read(const at::Tensor& tensor) {
  return tensor.is_cpu() &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble);
}

}  // namespace

std::vector<const kernels::KernelSet*> usable_kernel_sets() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return {&kernels::kPortable, &kernels::kAvx2, &kernels::kAvx512};
  if (capability == "AVX2") return {&kernels::kPortable, &kernels::kAvx2};
  return {&kernels::kPortable};
}

bool use_fused_kernels(const at::Tensor& tensor) {
  return chosen_kernel_set() != nullptr && kernels_can_read(tensor) &&
         c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
}

const kernels::Kernels& kernels_for(const at::Tensor& tensor) {
  const kernels::KernelSet* set = chosen_kernel_set();
  TORCH_CHECK(set != nullptr && kernels_can_read(tensor), "no kernels for ", tensor.toString());
  return tensor.scalar_type() == at::kFloat ? set->float32 : set->float64;
}

kernels::Matrix as_matrix(const at::Tensor& tensor) {
  return tensor.defined() ? as_matrix(tensor, 0, tensor.size(0)) : kernels::Matrix{};
}

kernels::Matrix as_matrix(const at::Tensor& tensor, int64_t begin, int64_t end) {
  TORCH_CHECK(tensor.dim() == 2 && (tensor.stride(1) == 1 || tensor.size(1) == 1),
              "a matrix needs contiguous rows, but has strides ", tensor.strides());
  const int64_t stride = tensor.stride(0);
  return {static_cast<char*>(tensor.data_ptr()) + begin * stride * tensor.element_size(),
          end - begin, tensor.size(1), stride};
}

KernelOverride::KernelOverride(const kernels::KernelSet* set)
    : previous_(chosen_kernel_set().exchange(set)) {}

KernelOverride::~KernelOverride() {
  chosen_kernel_set() = previous_;
}

}  // namespace lockstep
