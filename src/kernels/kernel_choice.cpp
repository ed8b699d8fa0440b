#include "kernels/kernel_choice.h"

#include <ATen/Version.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <cstdlib>

#include "core/error.h"

namespace lockstep {
namespace {

const kernels::KernelSet* kernel_set_for(const std::string& choice) {
  if (choice != "auto" && choice != "aten" && choice != "cuda") {
    fail_input("LOCKSTEP_KERNELS must be auto, aten or cuda, but is '{}'", choice);
  }
  return choice == "auto" ? usable_kernel_sets().back() : nullptr;
}

std::atomic<const kernels::KernelSet*>& chosen_kernel_set() {
  static std::atomic set = kernel_set_for(kernel_choice());
  return set;
}

std::atomic<bool>& device_kernels_chosen() {
  static std::atomic chosen = kernel_choice() == "cuda";
  return chosen;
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

std::string kernel_choice() {
  const char* given = std::getenv("LOCKSTEP_KERNELS");  // NOLINT(concurrency-mt-unsafe)
  std::string choice = given != nullptr && *given != '\0' ? given : "auto";
  kernel_set_for(choice);
  return choice;
}

bool use_device_kernels() {
  return device_kernels_chosen();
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
    : previous_set_(chosen_kernel_set().exchange(set)),
      previous_device_kernels_(device_kernels_chosen().exchange(false)) {}

KernelOverride::KernelOverride(const std::string& choice) : KernelOverride(kernel_set_for(choice)) {
  device_kernels_chosen() = choice == "cuda";
}

KernelOverride::~KernelOverride() {
  chosen_kernel_set() = previous_set_;
  device_kernels_chosen() = previous_device_kernels_;
}

}  // namespace lockstep
