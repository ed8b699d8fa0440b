#include "models/aesfa/octave.h"

#include <ATen/ATen.h>

#include <cmath>

#include "core/error.h"
#include "kernels/convolution.h"

namespace lockstep::aesfa {
namespace {

std::vector<int64_t> kernel_shape(int64_t in, int64_t out, int64_t kernel) {
  require_odd_kernel(kernel);
  return {out, in, kernel, kernel};
}

at::Tensor octave_weight(const Scope& scope, int64_t in, int64_t out, int64_t kernel) {
  const std::vector<int64_t> shape = kernel_shape(in, out, kernel);
  return scope.uniform("weight", shape, 1 / std::sqrt(in * kernel * kernel));
}

at::Tensor halved(const at::Tensor& x) {
  return at::avg_pool2d(x, 2);
}

}  // namespace

OctaveWidths OctaveWidths::split(int64_t channels, double alpha) {
  const double high = std::floor(static_cast<double>(channels) * (1 - alpha));
  if (!(high >= 1 && high < static_cast<double>(channels))) {
    fail_input(
        "an alpha of {} leaves the {} band none of {} channels; each needs one, so bring alpha "
        "nearer 0.5 or add channels",
        alpha, high < 1 ? "high" : "low", channels);
  }
  return {static_cast<int64_t>(high), channels - static_cast<int64_t>(high)};
}

void require_odd_kernel(int64_t kernel) {
  if (kernel < 1 || kernel % 2 == 0) {
    fail_input("a kernel must have an odd size, so that it has a centre, but has {}; try {}",
               kernel, std::max<int64_t>(kernel + 1, 1));
  }
}

FirstOctaveConv::FirstOctaveConv(const Scope& scope, int64_t in, OctaveWidths out,
                                 const OctaveStyle& style)
    : style_(style),
      weights_{octave_weight(scope / "convh", in, out.high, style.kernel),
               octave_weight(scope / "convl", in, out.low, style.kernel)} {}

Octaves FirstOctaveConv::operator()(const at::Tensor& x) const {
  const ConvolutionStyle style{.stride = style_.stride, .slope = style_.slope};
  return {convolve({{x}}, weights_.high, {}, style),
          convolve({{halved(x)}}, weights_.low, {}, style)};
}

OctaveConv::OctaveConv(const Scope& scope, OctaveWidths in, OctaveWidths out,
                       const OctaveStyle& style)
    : style_(style),
      from_high_{octave_weight(scope / "H2H", in.high, out.high, style.kernel),
                 octave_weight(scope / "H2L", in.high, out.low, style.kernel)},
      from_low_{octave_weight(scope / "L2H", in.low, out.high, style.kernel),
                octave_weight(scope / "L2L", in.low, out.low, style.kernel)} {}

Octaves OctaveConv::operator()(const Octaves& x) const {
  const ConvolutionStyle style{.stride = style_.stride, .slope = style_.slope};
  const at::Tensor low =
      convolve({{halved(x.high)}, {x.low}}, at::cat({from_high_.low, from_low_.low}, 1), {}, style);
  if (style_.kernel == 1 && style_.stride == 1) {
    // A pointwise layer may come before the upsampling, where it has a quarter of the work.
    return {add_upsampled(at::conv2d(x.high, from_high_.high), at::conv2d(x.low, from_low_.high),
                          style_.slope),
            low};
  }
  const at::Tensor weight = at::cat({from_high_.high, from_low_.high}, 1);
  return {convolve({{x.high}, {.maps = x.low, .upsampled = true}}, weight, {}, style), low};
}

DepthwiseOctaveConv::DepthwiseOctaveConv(const Scope& scope, OctaveWidths widths,
                                         const OctaveStyle& style)
    : style_(style),
      weights_{octave_weight(scope / "H2H", 1, widths.high, style.kernel),
               octave_weight(scope / "L2L", 1, widths.low, style.kernel)} {}

Octaves DepthwiseOctaveConv::operator()(const Octaves& x) const {
  return {convolve_groups(x.high, weights_.high.unsqueeze(0), {}, style_.stride, style_.slope),
          convolve_groups(x.low, weights_.low.unsqueeze(0), {}, style_.stride, style_.slope)};
}

LastOctaveConv::LastOctaveConv(const Scope& scope, OctaveWidths in, int64_t out, int64_t kernel)
    : weights_{octave_weight(scope / "convh", in.high, out, kernel),
               octave_weight(scope / "convl", in.low, out, kernel)} {}

std::pair<at::Tensor, at::Tensor> LastOctaveConv::operator()(const Octaves& x,
                                                             const at::Tensor& projection) const {
  const auto projected = [&](const at::Tensor& weight) {
    if (!projection.defined()) return weight;
    return projection.mm(weight.flatten(1)).unflatten(1, weight.sizes().slice(1));
  };
  const at::Tensor high = convolve({{x.high}}, projected(weights_.high), {}, {});
  const at::Tensor weight = projected(weights_.low);
  if (weight.size(-1) > 1) {
    return {high, convolve({{.maps = x.low, .upsampled = true}}, weight, {}, {})};
  }
  return {high, at::upsample_nearest2d(at::conv2d(x.low, weight), high.sizes().slice(2))};
}

UpsamplingOctaveConv::UpsamplingOctaveConv(const Scope& scope, OctaveWidths in, OctaveWidths out,
                                           int64_t kernel)
    : high_(scope / "conv_h", kernel_shape(in.high, out.high, kernel), {}),
      low_(scope / "conv_l", kernel_shape(in.low, out.low, kernel), {}) {}

Octaves UpsamplingOctaveConv::operator()(const Octaves& x) const {
  return {convolve({{.maps = x.high, .upsampled = true}}, high_.weight(), high_.bias(), {}),
          convolve({{.maps = x.low, .upsampled = true}}, low_.weight(), low_.bias(), {})};
}

}  // namespace lockstep::aesfa
