#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/convolution.h"
#include "models/aesfa/aesfa.h"
#include "models/aesfa/stem.h"
#include "models/pictures.h"

namespace lockstep::aesfa {
namespace {

/// The low band of a content code is an eighth of the picture's size, and needs two pixels.
int64_t padding_after(int64_t side) {
  return std::max<int64_t>((side + 7) / 8 * 8, 16) - side;
}

/// Adaptive average pooling along one axis. ATen's own has no deterministic gradient on a GPU.
at::Tensor pooled_along(const at::Tensor& x, int64_t dim, int64_t bins) {
  const int64_t size = x.size(dim);
  std::vector<at::Tensor> means;
  for (int64_t i = 0; i < bins; ++i) {
    means.push_back(x.slice(dim, i * size / bins, ((i + 1) * size + bins - 1) / bins).mean(dim));
  }
  return at::stack(means, dim);
}

class Encoder final : public NativeNetwork {
 public:
  Encoder(const Shape& shape, const Init& init)
      : NativeNetwork(init),
        code_side_(shape.style_kernel),
        scale_(init.options),
        stem_(Scope(*this), shape.channels, shape.widths(1)),
        widen1_(Scope(*this) / "OctConv1_2", shape.widths(1), shape.widths(2), kPointwise),
        mix1_(Scope(*this) / "OctConv1_3", shape.widths(2), shape.widths(2), {.slope = kSlope}),
        shrink_(Scope(*this) / "OctConv2_1", shape.widths(2), {.stride = 2, .slope = kSlope}),
        widen2_(Scope(*this) / "OctConv2_2", shape.widths(2), shape.widths(4), kPointwise),
        mix2_(Scope(*this) / "OctConv2_3", shape.widths(4), shape.widths(4), {.slope = kSlope}) {}

  std::vector<std::string> methods() const override { return {"forward", "style", "features"}; }
  std::vector<std::string> argument_names(const std::string& /*method*/) const override {
    return {"image"};
  }

  Values call(const std::string& method, const Values& arguments) override {
    const at::Tensor& pictures = sole_pictures(arguments);
    const int64_t height = pictures.size(2);
    const int64_t width = pictures.size(3);
    Octaves x = stem_(scale_.normalize(
        reflect_pad(pictures, {0, padding_after(width), 0, padding_after(height)})));
    x = widen1_(x);
    x = mix1_(x);
    const Octaves first = method == "features" ? x : Octaves{};
    x = shrink_(x);
    x = widen2_(x);
    x = mix2_(x);
    if (method == "forward") return {Value(Values{x.high, x.low, height, width})};
    const Value code = Values{pooled(x.high), pooled(x.low)};
    if (method == "style") return {code};
    return {Values{first.high, first.low, x.high, x.low}, code};
  }

 private:
  static constexpr OctaveStyle kPointwise{.kernel = 1, .slope = kSlope};

  at::Tensor pooled(const at::Tensor& maps) const {
    if (!maps.is_cpu() && !at::globalContext().deterministicAlgorithms()) {
      return at::adaptive_avg_pool2d(maps, {code_side_, code_side_});
    }
    const at::Tensor rows = pooled_along(maps.permute({0, 2, 3, 1}), 1, code_side_);
    return pooled_along(rows, 2, code_side_).permute({0, 3, 1, 2});
  }

  int64_t code_side_;
  ImageNetScale scale_;
  Stem stem_;
  OctaveConv widen1_;
  OctaveConv mix1_;
  DepthwiseOctaveConv shrink_;
  OctaveConv widen2_;
  OctaveConv mix2_;
};

}  // namespace

std::unique_ptr<Network> EncoderOptions::build(const Init& init) const {
  return started(std::make_unique<Encoder>(*this, init));
}

}  // namespace lockstep::aesfa
