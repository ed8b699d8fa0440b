#include "kernels/kernel_choice.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <cstdlib>

#include "core/error.h"

namespace lockstep {
namespace {

// Only tests set this. It is process-wide since operators run on autograd's and OpenMP's threads.
std::atomic<const KernelSetting*> overriding_setting = nullptr;

std::atomic<bool> cpu_kernels_allowed = true;

KernelSetting parse_setting(const std::string& choice) {
  if (choice == "auto") return {.cpu = usable_kernel_sets().back()};
  if (choice != "aten" && choice != "cuda") {
    fail_input("LOCKSTEP_KERNELS must be auto, aten or cuda, but is '{}'", choice);
  }
  return {.cuda = choice == "cuda"};
}

const KernelSetting& kernel_setting() {
  static const KernelSetting from_environment = parse_setting(kernel_choice());
  const KernelSetting* overriding = overriding_setting;
  return overriding != nullptr ? *overriding : from_environment;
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
  parse_setting(choice);
  return choice;
}

Backend backend_for(const at::Tensor& tensor) {
  const KernelSetting& setting = kernel_setting();
  if (setting.cuda) return Backend::kCuda;
  const bool autocast = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
  return cpu_kernels_allowed && setting.cpu != nullptr && kernels_can_read(tensor) && !autocast
             ? Backend::kCpu
             : Backend::kAten;
}

void allow_cpu_kernels(bool allowed) {
  cpu_kernels_allowed = allowed;
}

bool own_products_win() {
#if defined(__x86_64__)
  return !at::hasMKL() || !__builtin_cpu_is("intel");
#else
  return true;
#endif
}

bool own_fused_products_win() {
#if defined(__x86_64__)
  return own_products_win() || __builtin_cpu_supports("avx512vbmi2");
#else
  return true;
#endif
}

const kernels::Kernels& cpu_kernels(const at::Tensor& tensor) {
  const kernels::KernelSet* set = kernel_setting().cpu;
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

void* address_of(const at::Tensor& tensor, int64_t index) {
  if (!tensor.defined()) return nullptr;
  return static_cast<char*>(tensor.data_ptr()) + index * tensor.stride(0) * tensor.element_size();
}

KernelOverride::KernelOverride(const kernels::KernelSet* set)
    : setting_{.cpu = set}, previous_(overriding_setting.exchange(&setting_)) {}

KernelOverride::KernelOverride(const std::string& choice)
    : setting_(parse_setting(choice)), previous_(overriding_setting.exchange(&setting_)) {}

KernelOverride::~KernelOverride() {
  overriding_setting = previous_;
}

}  // namespace lockstep
