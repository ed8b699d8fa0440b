#include "kernels/dense.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/tensor/gradient_buffer.h"
#include "kernels/kernel_choice.h"
#include "kernels/products.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct FusedDense : torch::autograd::Function<FusedDense> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& bias, DenseActivation activation) {
    const at::AutoDispatchBelowADInplaceOrView plain;
    at::Tensor y = at::empty({x.size(0), weight.size(0)}, x.options());
    sum_products(y, {{{x}, weight.t()}}, x.size(0),
                 {.bias = bias, .relu = activation == DenseActivation::kRelu});
    if (activation == DenseActivation::kTanh) y.tanh_();
    context->save_for_backward(
        {x, weight, bias, activation == DenseActivation::kNone ? at::Tensor() : y});
    context->saved_data["activation"] = static_cast<int64_t>(activation);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &weight = saved[1], &bias = saved[2], &y = saved[3];
    const auto activation = static_cast<DenseActivation>(context->saved_data["activation"].toInt());
    if (c10::GradMode::is_enabled()) return differentiable(gradients[0], saved, activation);

    const at::AutoDispatchBelowADInplaceOrView plain;
    const at::Tensor gradient = before_activation(gradients[0], y, activation).contiguous();
    variable_list results(4);
    if (context->needs_input_grad(0)) {
      results[0] = at::empty_like(x);
      sum_products(results[0], {{{gradient}, weight}}, x.size(0));
    }
    if (context->needs_input_grad(1) || context->needs_input_grad(2)) {
      results[1] = gradient_buffer(weight);
      results[2] = gradient_buffer(bias);
      if (!own_products_win()) {
        // With so few rows, `weight_gradients` spends too much of its time packing them.
        at::mm_out(results[1], gradient.t(), x);
        at::sum_out(results[2], gradient, {0});
      } else {
        weight_gradients(results[1], results[2], gradient, {{x}}, x.size(0));
      }
    }
    return results;
  }

  // This backward pass can itself be differentiated, as a gradient penalty needs.
  static variable_list differentiable(const at::Tensor& after, const variable_list& saved,
                                      DenseActivation activation) {
    const at::Tensor gradient = before_activation(after, saved[3], activation);
    return {gradient.mm(saved[1]), gradient.t().mm(saved[0]), gradient.sum(0), {}};
  }

  static at::Tensor before_activation(const at::Tensor& gradient, const at::Tensor& y,
                                      DenseActivation activation) {
    if (activation == DenseActivation::kNone) return gradient;
    return activation == DenseActivation::kTanh ? at::tanh_backward(gradient, y)
                                                : at::threshold_backward(gradient, y, 0);
  }
};

}  // namespace

at::Tensor dense(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                 DenseActivation activation) {
  if (backend_for(x) == Backend::kCpu && x.dtype() == weight.dtype() && x.size(0) > 0)
    return FusedDense::apply(x.contiguous(), weight, bias, activation);
  at::Tensor y = at::linear(x, weight, bias);
  if (activation == DenseActivation::kNone) return y;
  return activation == DenseActivation::kTanh ? y.tanh() : y.relu();
}

}  // namespace lockstep
