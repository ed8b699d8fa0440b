#include "models/flowavenet/wavenet.h"

#include <ATen/ATen.h>

#include <numbers>

#include "core/tensor/full_precision.h"
#include "kernels/flow_operators.h"
#include "kernels/kernel_choice.h"
#include "models/flowavenet/merged_weight.h"
#include "models/flowavenet/output_weight.h"
#include "nn/weight_norm.h"

namespace lockstep::flowavenet {
namespace {

/// Registers the parameters, and lists the merged weight's parts as `WaveNetWeights` reads them.
std::vector<MergedWeight::Part> wavenet_parts(const Scope& scope, const WaveNetShape& shape,
                                              const at::Tensor& condition_order) {
  const int64_t width = shape.width;
  std::vector<MergedWeight::Part> parts;
  const auto add_matrix = [&](const NormedParameters& layer, const at::Tensor& order = {}) {
    parts.push_back({std::make_unique<WeightNorm>(layer, order), layer.direction.numel()});
  };
  const auto add_bias = [&](std::vector<at::Tensor> terms) {
    parts.push_back({std::make_unique<SummedWeight>(std::move(terms)), width});
  };
  const auto tap_by_tap = [&](int64_t inputs) {
    return at::arange(3 * inputs, condition_order.options()).view({inputs, 3}).t().flatten();
  };

  std::vector<NormedParameters> conditions;
  std::vector<at::Tensor> gate_biases;
  std::vector<at::Tensor> skip_biases;
  const NormedParameters front(scope / "front_conv.0.conv", {width, shape.inputs, 3});
  add_matrix(front, tap_by_tap(shape.inputs));
  add_bias({front.bias});
  const at::Tensor taps = tap_by_tap(width);
  for (int64_t n = 0; n < shape.layers; ++n) {
    const Scope layer = scope / "res_blocks" / n;
    const NormedParameters filter(layer / "filter_conv.conv", {width, width, 3});
    const NormedParameters gate(layer / "gate_conv.conv", {width, width, 3});
    const NormedParameters residual(layer / "res_conv", {width, width, 1});
    const NormedParameters skip(layer / "skip_conv", {width, width, 1});
    const NormedParameters filter_c(layer / "filter_conv_c", {width, shape.conditions, 1});
    const NormedParameters gate_c(layer / "gate_conv_c", {width, shape.conditions, 1});
    add_matrix(filter, taps);
    add_matrix(gate, taps);
    add_matrix(skip);
    if (n + 1 < shape.layers) {
      add_matrix(residual);
      add_bias({residual.bias});
    }
    conditions.insert(conditions.end(), {filter_c, gate_c});
    gate_biases.insert(gate_biases.end(), {filter.bias, gate.bias});
    skip_biases.push_back(skip.bias);
  }
  for (const NormedParameters& layer : conditions) add_matrix(layer, condition_order);
  for (size_t i = 0; i < conditions.size(); ++i) add_bias({gate_biases[i], conditions[i].bias});
  add_bias(skip_biases);
  const NormedParameters hidden(scope / "final_conv.1.conv", {width, width, 1});
  add_matrix(hidden);
  add_bias({hidden.bias});
  parts.push_back({std::make_unique<OutputWeight>(scope / "final_conv.3", shape.outputs, width),
                   shape.outputs * (width + 1)});
  return parts;
}

/// A three-tap convolution of [batch, time, channels], as one matrix product.
at::Tensor convolve(const at::Tensor& x, const WaveNetWeights::Linear& layer, int64_t dilation) {
  return at::linear(unfold_taps(x, dilation), layer.weight, layer.bias);
}

/// Computes the same function as `fused_wavenet`, from separate operators.
at::Tensor composed_wavenet(const at::Tensor& input, const at::Tensor& condition,
                            const at::Tensor& merged, const WaveNetShape& shape) {
  const WaveNetWeights weights(merged, shape);
  const std::vector<at::Tensor> conditioned =
      at::linear(condition.view({input.size(0), input.size(2), -1}), weights.condition.weight,
                 weights.condition.bias)
          .chunk(shape.layers, 2);
  at::Tensor state = convolve(input.transpose(1, 2), weights.front, 1).relu();
  at::Tensor skips;
  for (int64_t n = 0; n < shape.layers; ++n) {
    const auto& [gates, skip, residual] = weights.layers[n];
    const at::Tensor gated =
        gated_activation(convolve(state, {gates}, int64_t{1} << n), conditioned[n]);
    skips = n == 0 ? at::linear(gated, skip, weights.skip_bias) : skips + at::linear(gated, skip);
    if (residual.weight.defined()) {
      state = (state + at::linear(gated, residual.weight, residual.bias)) / std::numbers::sqrt2;
    }
  }
  const at::Tensor hidden =
      at::linear(skips.relu(), weights.hidden.weight, weights.hidden.bias).relu();
  // These shifts and scales act on the audio, which has more bits than half precision.
  const FullPrecision full_precision;
  return at::linear(hidden.to(input.scalar_type()), weights.output.weight, weights.output.bias)
      .transpose(1, 2);
}

}  // namespace

WaveNetWeights::WaveNetWeights(const at::Tensor& merged, const WaveNetShape& shape)
    : layers(shape.layers) {
  const int64_t width = shape.width;
  std::vector<std::pair<at::Tensor*, int64_t>> views;  // Each view and its rows; 0 for a vector.
  std::vector<int64_t> sizes;
  const auto add = [&](at::Tensor& view, int64_t rows, int64_t size) {
    views.emplace_back(&view, rows);
    sizes.push_back(size);
  };
  const auto add_linear = [&](Linear& layer, int64_t outputs, int64_t inputs) {
    add(layer.weight, outputs, outputs * inputs);
    add(layer.bias, 0, outputs);
  };
  add_linear(front, width, 3 * shape.inputs);
  for (Layer& layer : layers) {
    add(layer.gates, 2 * width, 2 * width * 3 * width);
    add(layer.skip, width, width * width);
    if (&layer != &layers.back()) add_linear(layer.residual, width, width);
  }
  add_linear(condition, shape.layers * 2 * width, shape.conditions);
  add(skip_bias, 0, width);
  add_linear(hidden, width, width);
  add_linear(output, shape.outputs, width);

  // One split, whose backward pass is one concatenation.
  const std::vector<at::Tensor> pieces = merged.split_with_sizes(sizes);
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto [view, rows] = views[i];
    *view = rows == 0 ? pieces[i] : pieces[i].view({rows, -1});
  }
}

WaveNet::WaveNet(const Scope& scope, const WaveNetShape& shape, const at::Tensor& condition_order)
    : shape_(shape),
      weight_(scope.derive<MergedWeight>("weights", wavenet_parts(scope, shape, condition_order))) {
}

at::Tensor WaveNet::forward(const at::Tensor& input, at::Tensor& condition) const {
  return backend_for(input) == Backend::kCpu
             ? fused_wavenet(input, condition, weight_->value, shape_)
             : composed_wavenet(input, condition, weight_->value, shape_);
}

}  // namespace lockstep::flowavenet
