#include "kernels/flow_operators.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/tensor/full_precision.h"
#include "core/tensor/parallel.h"
#include "kernels/gpu/launch.h"
#include "kernels/kernel_choice.h"

namespace lockstep::gpu {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor empty_with_columns(const at::Tensor& like, int64_t columns) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape.back() = columns;
  return at::empty(shape, like.options());
}

struct GateFunction : torch::autograd::Function<GateFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& sums,
                            const at::Tensor& addend, bool keep) {
    const at::Tensor active = keep ? at::empty(sums.sizes(), sums.options()) : at::Tensor();
    at::Tensor output = empty_with_columns(sums, sums.size(-1) / 2);
    launch(Gate{as_array(sums), as_array(addend), as_array(active), as_array(output)}, sums);
    context->save_for_backward({active});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const at::Tensor active = context->get_saved_variables()[0];
    const at::Tensor given = with_plain_rows(gradients[0]);
    const at::Tensor to_sums = at::empty_like(active);
    launch(GateBackward{as_array(active), as_array(given), as_array(to_sums)}, active);
    return {to_sums, to_sums, {}};
  }
};

struct TapsFunction : torch::autograd::Function<TapsFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, int64_t dilation) {
    at::Tensor taps = empty_with_columns(x, 3 * x.size(2));
    launch(Taps{as_array(x), as_array(taps), x.size(1), dilation}, x);
    context->saved_data["dilation"] = dilation;
    return taps;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const at::Tensor given = with_plain_rows(gradients[0]);
    const at::Tensor to_x = empty_with_columns(given, given.size(2) / 3);
    const int64_t dilation = context->saved_data["dilation"].toInt();
    launch(Taps{as_array(to_x), as_array(given), given.size(1), dilation, /*adjoint=*/true}, given);
    return {to_x, {}};
  }
};

struct CouplingFunction : torch::autograd::Function<CouplingFunction> {
  static Stretches places_in(const at::Tensor& x) { return {x.size(0), x.size(1) / 2, x.size(2)}; }

  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const at::Tensor& affine) {
    const Stretches places = places_in(x);
    const at::Tensor output = at::empty(x.sizes(), x.options());
    const at::Tensor parts = empty_sums({places.jobs(), 1}, x);
    launch(Coupling{places, as_array(x), as_array(affine), as_array(output), as_array(parts)}, x);
    context->save_for_backward({affine, output});
    return {output, parts.sum().to(x.scalar_type())};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& affine = saved[0];
    const at::Tensor& output = saved[1];
    const at::Tensor to_output = with_plain_rows(gradients[0]);
    const at::Tensor to_x = at::empty_like(output);
    const at::Tensor to_affine = at::empty(affine.sizes(), affine.options());
    launch(
        CouplingBackward{places_in(output), as_array(affine), as_array(output), as_array(to_output),
                         as_array(gradients[1].view({1, 1})), as_array(to_x), as_array(to_affine)},
        output);
    return {to_x, to_affine};
  }
};

}  // namespace
}  // namespace lockstep::gpu

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Unfolds the taps with ATen's operators. Autograd's own backward pass would launch seven of them,
/// not three.
struct ComposedTapsFunction : torch::autograd::Function<ComposedTapsFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, int64_t dilation) {
    context->saved_data["dilation"] = dilation;
    const int64_t length = x.size(1);
    const at::Tensor padded = at::constant_pad_nd(x, {0, 0, dilation, dilation});
    return at::cat({padded.narrow(1, 0, length), x, padded.narrow(1, 2 * dilation, length)}, 2);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const int64_t dilation = context->saved_data["dilation"].toInt();
    const std::vector<at::Tensor> taps = gradients[0].chunk(3, 2);
    const at::Tensor to_x = taps[1].clone(at::MemoryFormat::Contiguous);
    to_x.slice(1, 0, -dilation).add_(taps[0].slice(1, dilation));
    to_x.slice(1, dilation).add_(taps[2].slice(1, 0, -dilation));
    return {to_x, {}};
  }
};

constexpr double kUpsamplingSlope = 0.4;

/// Calls `work(job, item)` for each item of the batch, in parallel.
template <class Work>
void for_upsampled_items(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const at::Tensor& output, int64_t first_band, const Work& work) {
  const int64_t factor = weight.size(3) / 2;
  const std::vector<at::Tensor> inputs = input.unbind();
  const std::vector<at::Tensor> outputs = output.unbind();
  parallel_ranges(input.size(0), 1, [&](int64_t begin, int64_t end) {
    const at::Tensor scratch =
        at::empty({kernels::upsampling_scratch(output.size(2), factor)}, input.options());
    for (int64_t item = begin; item < end; ++item) {
      work({as_matrix(inputs[item]), as_matrix(outputs[item]), first_band, factor,
            weight.data_ptr(), bias.data_ptr(), kUpsamplingSlope, scratch.data_ptr()},
           item);
    }
  });
}

struct UpsampleFunction : torch::autograd::Function<UpsampleFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias, int64_t first_band,
                            int64_t bands) {
    at::Tensor output =
        at::empty({input.size(0), input.size(1) * weight.size(3) / 2, bands}, input.options());
    for_upsampled_items(
        input, weight, bias, output, first_band,
        [&](const kernels::Upsampling& job, int64_t) { cpu_kernels(input).upsample(job); });
    context->save_for_backward({input, weight, bias, output});
    context->saved_data["first_band"] = first_band;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) {
    const auto saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor to_input = at::zeros_like(input);
    const at::Tensor per_item = at::empty({input.size(0), weight.numel() + 1}, input.options());
    const std::vector<at::Tensor> to_outputs = given[0].contiguous().unbind();
    const std::vector<at::Tensor> to_inputs = to_input.unbind();
    for_upsampled_items(input, weight, saved[2], saved[3],
                        context->saved_data["first_band"].toInt(),
                        [&](const kernels::Upsampling& job, int64_t item) {
                          cpu_kernels(input).upsample_backward(
                              job, as_matrix(to_outputs[item]), as_matrix(to_inputs[item]),
                              as_matrix(per_item, item, item + 1).data);
                        });
    const auto sums = per_item.sum(0).split_with_sizes({weight.numel(), 1});
    return {to_input, sums[0].view(weight.sizes()), sums[1], {}, {}};
  }
};

}  // namespace

at::Tensor gated_activation(const at::Tensor& sums, const at::Tensor& addend) {
  TORCH_CHECK(
      sums.sizes() == addend.sizes() && sums.size(-1) % 2 == 0 && sums.device() == addend.device(),
      "cannot gate ", sums.sizes(), " plus ", addend.sizes());
  if (backend_for(sums) == Backend::kCuda) {
    const bool keep =
        at::GradMode::is_enabled() && (sums.requires_grad() || addend.requires_grad());
    return gpu::GateFunction::apply(gpu::with_plain_rows(sums), gpu::with_plain_rows(addend), keep);
  }
  const auto halves = (sums + addend).chunk(2, -1);
  return halves[0].tanh() * halves[1].sigmoid();
}

at::Tensor unfold_taps(const at::Tensor& x, int64_t dilation) {
  TORCH_CHECK(x.dim() == 3, "cannot unfold the taps of ", x.sizes());
  return backend_for(x) == Backend::kCuda
             ? gpu::TapsFunction::apply(gpu::with_plain_rows(x), dilation)
             : ComposedTapsFunction::apply(x, dilation);
}

std::pair<at::Tensor, at::Tensor> couple(const at::Tensor& x, const at::Tensor& affine) {
  TORCH_CHECK(x.dim() == 3 && x.size(1) % 2 == 0 && x.sizes() == affine.sizes() &&
                  x.device() == affine.device(),
              "cannot couple ", x.sizes(), " by ", affine.sizes());
  if (backend_for(x) == Backend::kCuda) {
    const auto results =
        gpu::CouplingFunction::apply(gpu::with_plain_rows(x), gpu::with_plain_rows(affine));
    return {results[0], results[1]};
  }
  const auto halves = x.chunk(2, 1);
  const auto log_scale_and_shift = affine.to(x.scalar_type()).chunk(2, 1);
  const at::Tensor log_factor = -log_scale_and_shift[0];
  return {at::cat({(halves[1] - log_scale_and_shift[1]) * log_factor.exp(), halves[0]}, 1),
          log_factor.sum()};
}

at::Tensor upsample_bands(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          int64_t first_band, int64_t bands) {
  if (backend_for(input) == Backend::kCpu) {
    return UpsampleFunction::apply(input, weight, bias, first_band, bands);
  }
  const FullPrecision full_precision;  // Sums of six terms gain nothing from autocast.
  // This is a matrix product, since libraries are slow at one-channel transposed convolutions.
  const int64_t frames = input.size(1);
  const int64_t factor = weight.size(3) / 2;
  const at::Tensor padded = at::constant_pad_nd(input, {1, 1, 1, 1});
  std::vector<at::Tensor> taps;
  for (int64_t tap = 0; tap < 6; ++tap) {
    taps.push_back(
        padded.narrow(1, 1 - tap % 2, frames + 1).narrow(2, first_band + 2 - tap / 2, bands));
  }
  const at::Tensor phases = at::matmul(at::stack(taps, 3), weight.view({6, factor}));
  const at::Tensor sums =
      phases.transpose(2, 3).flatten(1, 2).narrow(1, factor / 2, frames * factor);
  return at::leaky_relu(sums + bias, kUpsamplingSlope).contiguous();
}

}  // namespace lockstep
