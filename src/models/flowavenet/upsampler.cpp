#include "models/flowavenet/upsampler.h"

#include <ATen/ATen.h>

#include "kernels/flow_operators.h"
#include "nn/weight_norm.h"

namespace lockstep::flowavenet {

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
