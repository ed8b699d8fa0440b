#include "models/aesfa/adaptive.h"

#include <ATen/ATen.h>

#include "core/error.h"
#include "core/tensor/full_precision.h"
#include "kernels/convolution.h"
#include "models/aesfa/octave.h"

namespace lockstep::aesfa {
namespace {

constexpr double kInstanceNormEpsilon = 1e-5;

KernelPredictor::Shape checked_shape(const KernelPredictor::Shape& shape) {
  require_odd_kernel(shape.kernel);
  if (shape.group < 1 || shape.channels % shape.group != 0) {
    fail_input("{} channels cannot be divided into groups of {}", shape.channels, shape.group);
  }
  return shape;
}

}  // namespace

KernelPredictor::KernelPredictor(const Scope& scope, const Shape& shape)
    : shape_(checked_shape(shape)),
      spatial_(scope / "spatial",
               {shape.channels * shape.group, shape.style, shape.kernel, shape.kernel}, {}),
      pointwise_(scope / "pointwise" / 1, {shape.channels * shape.group, shape.style, 1, 1}, {}),
      bias_(scope / "bias" / 1, {shape.channels, shape.style, 1, 1}, {}) {}

PredictedKernels KernelPredictor::operator()(const at::Tensor& code) const {
  const auto [style, channels, group, kernel] = shape_;
  if (code.dim() != 4 || !code.sizes().slice(1).equals({style, kernel, kernel})) {
    fail_input("a style code must have the shape [B, {}, {}, {}], but has {}", style, kernel,
               kernel, format_shape(code.sizes()));
  }
  const at::Tensor mean = code.mean({2, 3});
  const auto predict = [&](const WeightAndBias& layer) {
    return at::linear(mean, layer.weight().flatten(1), layer.bias());
  };
  const at::Tensor spatial = convolve({{code}}, spatial_.weight(), spatial_.bias(), {})
                                 .reshape({-1, group, group * kernel * kernel});
  const at::Tensor merged = predict(pointwise_).view({-1, group, group}).bmm(spatial);
  return {merged.view({-1, channels, group, kernel, kernel}), predict(bias_)};
}

AdaptiveConv::AdaptiveConv(const Scope& scope, int64_t channels, double slope)
    : conv_(scope / "conv", {channels, channels, 3, 3}, {}), slope_(slope) {}

at::Tensor AdaptiveConv::operator()(at::Tensor x, const PredictedKernels& kernels) const {
  x = widened(x);
  const int64_t samples = x.size(0);
  at::Tensor weight = kernels.weight;
  if (x.is_cpu()) {
    // The norm's division is done on the kernels, which are far smaller than the maps.
    x = x - x.mean({2, 3}, /*keepdim=*/true);
    const at::Tensor scale = x.square().mean({2, 3}).add(kInstanceNormEpsilon).rsqrt();
    const int64_t group = weight.size(2);
    weight = weight.unflatten(1, {-1, group}) * scale.view({samples, -1, 1, group, 1, 1});
    weight = weight.flatten(1, 2);
  } else {
    x = at::group_norm(x, x.size(1), {}, {}, kInstanceNormEpsilon);
    weight = weight.expand({samples, -1, -1, -1, -1});
  }
  x = convolve_groups(x, weight, kernels.bias.expand({samples, -1}));
  return convolve({{x}}, conv_.weight(), conv_.bias(), {.slope = slope_});
}

}  // namespace lockstep::aesfa
