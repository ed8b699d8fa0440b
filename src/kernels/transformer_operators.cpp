#include "kernels/transformer_operators.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "kernels/gpu/launch.h"
#include "kernels/kernel_choice.h"

namespace lockstep::gpu {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor empty_rows_like(const at::Tensor& like) {
  return at::empty(like.sizes(), like.options());
}

Patches patches_in(const at::Tensor& tokens) {
  return {tokens.size(0), tokens.size(1), tokens.size(2)};
}

struct ModulateFunction : torch::autograd::Function<ModulateFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tokens,
                            const at::Tensor& shift, const at::Tensor& scale, double epsilon) {
    const at::DeviceType kind = tokens.device().type();
    const bool rounded =
        at::autocast::is_autocast_enabled(kind) && tokens.scalar_type() != at::kDouble;
    const auto type = rounded ? at::autocast::get_autocast_dtype(kind) : tokens.scalar_type();
    at::Tensor output = at::empty(tokens.sizes(), tokens.options().dtype(type));
    const at::Tensor moments = empty_sums({tokens.size(0), tokens.size(1), 2}, tokens);
    launch(Modulate{as_array(tokens), as_array(shift), as_array(scale), as_array(moments),
                    as_array(output), epsilon},
           tokens);
    context->save_for_backward({tokens, scale, moments});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& tokens = saved[0];
    const Normalised normal{as_array(tokens), as_array(saved[2])};
    const at::Tensor given = with_plain_rows(gradients[0]);
    const at::Tensor to_tokens = empty_rows_like(tokens);
    launch(ModulateBackward{normal, as_array(saved[1]), as_array(given), as_array(to_tokens)},
           tokens);
    const Patches places = patches_in(tokens);
    const at::Tensor parts = empty_sums({2, places.samples, places.groups(), places.width}, tokens);
    launch(ModulateSums{places, normal, as_array(given), as_array(parts[0]), as_array(parts[1])},
           tokens);
    const at::Tensor sums = parts.sum(2);
    return {to_tokens, sums[0], sums[1], {}};
  }
};

struct AddGatedFunction : torch::autograd::Function<AddGatedFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tokens,
                            const at::Tensor& gate, const at::Tensor& branch) {
    at::Tensor output = empty_rows_like(tokens);
    launch(AddGated{as_array(tokens), as_array(gate), as_array(branch), as_array(output)}, tokens);
    context->save_for_backward({gate, branch});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const variable_list saved = context->get_saved_variables();
    const at::Tensor given = with_plain_rows(gradients[0]);
    const Patches places = patches_in(given);
    const at::Tensor parts = empty_sums({places.samples, places.groups(), places.width}, given);
    const at::Tensor to_branch = empty_rows_like(saved[1]);
    launch(AddGatedBackward{places, as_array(saved[0]), as_array(saved[1]), as_array(given),
                            as_array(parts), as_array(to_branch)},
           given);
    return {given, parts.sum(1), to_branch};
  }
};

struct GeluFunction : torch::autograd::Function<GeluFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    at::Tensor output = empty_rows_like(x);
    launch(Gelu{as_array(x), {}, as_array(output)}, x);
    context->save_for_backward({x});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor given = with_plain_rows(gradients[0]);
    const at::Tensor to_x = empty_rows_like(x);
    launch(Gelu{as_array(x), as_array(given), as_array(to_x)}, x);
    return {to_x};
  }
};

}  // namespace
}  // namespace lockstep::gpu

namespace lockstep {
namespace {

void check_per_sample(const at::Tensor& values, const at::Tensor& tokens) {
  TORCH_CHECK(tokens.dim() == 3 && values.sizes().equals({tokens.size(0), tokens.size(2)}) &&
                  values.device() == tokens.device(),
              "cannot modulate tokens of ", tokens.sizes(), " by ", values.sizes());
}

}  // namespace

at::Tensor modulated_norm(const at::Tensor& tokens, const at::Tensor& shift,
                          const at::Tensor& scale, double epsilon) {
  check_per_sample(shift, tokens);
  check_per_sample(scale, tokens);
  if (backend_for(tokens) == Backend::kCuda) {
    return gpu::ModulateFunction::apply(gpu::with_plain_rows(tokens), gpu::with_plain_rows(shift),
                                        gpu::with_plain_rows(scale), epsilon);
  }
  const at::Tensor normed = at::layer_norm(tokens, {tokens.size(2)}, {}, {}, epsilon);
  // In half precision, adding 1 would round a small scale away.
  const auto wide = [&](const at::Tensor& x) { return x.to(tokens.scalar_type()).unsqueeze(1); };
  return wide(shift).addcmul(normed, wide(scale) + 1);
}

at::Tensor add_gated(const at::Tensor& tokens, const at::Tensor& gate, const at::Tensor& branch) {
  check_per_sample(gate, tokens);
  TORCH_CHECK(branch.sizes() == tokens.sizes() && branch.device() == tokens.device(), "cannot add ",
              branch.sizes(), " to tokens of ", tokens.sizes());
  if (backend_for(tokens) == Backend::kCuda) {
    return gpu::AddGatedFunction::apply(gpu::with_plain_rows(tokens), gpu::with_plain_rows(gate),
                                        gpu::with_plain_rows(branch));
  }
  return tokens.addcmul(gate.unsqueeze(1), branch);
}

at::Tensor tanh_gelu(const at::Tensor& x) {
  if (backend_for(x) == Backend::kCuda) return gpu::GeluFunction::apply(gpu::with_plain_rows(x));
  return at::gelu(x, "tanh");
}

}  // namespace lockstep
