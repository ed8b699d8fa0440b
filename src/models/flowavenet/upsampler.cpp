#include "models/flowavenet/upsampler.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/tensor/full_precision.h"
#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"
#include "nn/weight_norm.h"

namespace lockstep::flowavenet {
namespace {

constexpr double kLeakySlope = 0.4;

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
            weight.data_ptr(), bias.data_ptr(), kLeakySlope, scratch.data_ptr()},
           item);
    }
  });
}

struct UpsampleFunction : torch::autograd::Function<UpsampleFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias, int64_t first_band,
                            int64_t bands) {
    at::Tensor output =
        at::empty({input.size(0), input.size(1) * weight.size(3) / 2, bands}, input.options());
    for_upsampled_items(
        input, weight, bias, output, first_band,
        [&](const kernels::Upsampling& job, int64_t) { kernels_for(input).upsample(job); });
    context->save_for_backward({input, weight, bias, output});
    context->saved_data["first_band"] = first_band;
    return output;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& given) {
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
                          kernels_for(input).upsample_backward(
                              job, as_matrix(to_outputs[item]), as_matrix(to_inputs[item]),
                              as_matrix(per_item, item, item + 1).data);
                        });
    const auto sums = per_item.sum(0).split_with_sizes({weight.numel(), 1});
    return {to_input, sums[0].view(weight.sizes()), sums[1], {}, {}};
  }
};

/// One stage: [batch, frames, all bands] to [batch, factor * frames, `bands` from `first_band`].
at::Tensor upsample_bands(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          int64_t first_band, int64_t bands) {
  if (use_fused_kernels(input)) {
    return UpsampleFunction::apply(input, weight, bias, first_band, bands);
  }
  const FullPrecision full_precision;  // Six terms a sum gain nothing from rounding.
  // A matrix product: libraries are slow at transposed convolutions of a single channel.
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
  return at::leaky_relu(sums + bias, kLeakySlope).contiguous();
}

}  // namespace

at::Tensor squeezed_order(int64_t bands, int64_t squeezes, int64_t halves, at::Device device) {
  // The paper's channels are [band][first squeeze]...[last squeeze]; in memory the last squeeze
  // takes the largest step and the band the smallest.
  std::vector<int64_t> shape{halves, bands / 2};
  shape.resize(2 + squeezes, 2);
  std::vector<int64_t> axes{0};
  for (int64_t axis = squeezes + 1; axis >= 1; --axis) axes.push_back(axis);
  const at::Tensor channels = at::arange((halves * bands / 2) << squeezes, at::kInt);
  return channels.view(shape).permute(axes).flatten().to(device);
}

Upsampler::Upsampler(const Scope& scope, const std::vector<int64_t>& factors) {
  for (const int64_t factor : factors) {
    // PyTorch numbers the activations too.
    const Scope stage = scope / static_cast<int64_t>(2 * stages_.size());
    const NormedParameters parameters(stage, {1, 1, 3, 2 * factor});
    stages_.push_back({stage.derive<WeightNorm>("weight", parameters), parameters.bias});
  }
}

Condition Upsampler::forward(const at::Tensor& mel) const {
  const int64_t bands = mel.size(1);
  at::Tensor x = mel.transpose(1, 2).contiguous();
  for (size_t i = 0; i + 1 < stages_.size(); ++i) {
    x = upsample_bands(x, stages_[i].weight->value, stages_[i].bias, 0, bands);
  }
  const auto& [weight, bias] = stages_.back();
  return {upsample_bands(x, weight->value, bias, 0, bands / 2),
          upsample_bands(x, weight->value, bias, bands / 2, bands / 2)};
}

}  // namespace lockstep::flowavenet
