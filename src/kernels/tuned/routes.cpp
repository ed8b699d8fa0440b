#include "kernels/tuned/routes.h"

#include <ATen/ATen.h>
#include <ATen/ops/linear_compositeimplicitautograd_dispatch.h>
#include <torch/library.h>

#include <algorithm>

#include "kernels/kernel_choice.h"
#include "kernels/tuned/operators.h"

namespace lockstep {
namespace {

// The CPU's backward pass runs on the calling thread too. A script's other threads are left alone.
thread_local bool tunes_this_thread = false;

// BackendSelect is the last key before a device's own, and these operators have no kernel for it.
template <class Operator, auto kTuned, class Schema = typename Operator::schema>
struct Route;

template <class Operator, auto kTuned, class Result, class... Arguments>
struct Route<Operator, kTuned, Result(Arguments...)> {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the types must be the operator's own.
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    keys = keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    if (tunes_this_thread && keys.highestPriorityTypeId() == c10::DispatchKey::CPU) {
      if (auto result = kTuned(arguments...)) return *std::move(result);
    }
    return Operator::redispatch(keys, arguments...);
  }
};

template <class Operator, auto kTuned>
void add_route(torch::Library& library) {
  const std::string overload = Operator::overload_name;
  const std::string name = Operator::name + (overload.empty() ? "" : '.' + overload);
  library.impl(name.c_str(), TORCH_FN((Route<Operator, kTuned>::call)));
}

at::Tensor route_linear(const at::Tensor& x, const at::Tensor& weight,
                        const tuned::Optional& bias) {
  if (tunes_this_thread) {
    if (auto result = tuned::linear(x, weight, bias)) return *std::move(result);
  }
  return at::compositeimplicitautograd::linear(x, weight, bias);
}

struct Routes {
  Routes() {
    namespace ops = at::_ops;
    add_route<ops::mm, tuned::mm>(below);
    add_route<ops::addmm, tuned::addmm>(below);
    add_route<ops::bmm, tuned::bmm>(below);
    add_route<ops::convolution, tuned::convolution>(below);
    add_route<ops::convolution_backward, tuned::convolution_backward>(below);
    add_route<ops::max_pool2d_with_indices, tuned::max_pool2d>(below);
    add_route<ops::max_pool2d_with_indices_backward, tuned::max_pool2d_backward>(below);
    add_route<ops::native_batch_norm, tuned::batch_norm>(below);
    add_route<ops::native_batch_norm_backward, tuned::batch_norm_backward>(below);
    add_route<ops::_scaled_dot_product_flash_attention_for_cpu, tuned::attention>(below);
    add_route<ops::_scaled_dot_product_flash_attention_for_cpu_backward, tuned::attention_backward>(
        below);
    add_route<ops::bernoulli__float, tuned::bernoulli>(below);
    above.impl("linear", TORCH_FN(route_linear));
  }

  torch::Library below{torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__,
                       __LINE__};
  torch::Library above{torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU, __FILE__,
                       __LINE__};
};

}  // namespace

bool tuned::are_tunable(std::initializer_list<at::Tensor> tensors) {
  return backend_for(*tensors.begin()) == Backend::kCpu &&
         &cpu_kernels(*tensors.begin()) != &kernels::kPortable.float32 &&
         std::ranges::all_of(tensors, [](const at::Tensor& x) {
           return !x.defined() || (x.scalar_type() == at::kFloat && x.numel() > 0);
         });
}

void use_tuned_operators(bool on) {
  // It is never destroyed at exit, when PyTorch's table of operators may be gone.
  static auto* const routes = new std::optional<Routes>;
  tunes_this_thread = on;
  if (on && !*routes) routes->emplace();
  if (!on) routes->reset();
}

}  // namespace lockstep
