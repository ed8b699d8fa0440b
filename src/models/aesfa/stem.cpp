#include "models/aesfa/stem.h"

#include <ATen/ATen.h>

#include <optional>

#include "core/tensor/full_precision.h"
#include "kernels/convolution.h"
#include "models/aesfa/aesfa.h"

namespace lockstep::aesfa {

Stem::Stem(const Scope& encoder, int64_t channels, OctaveWidths out)
    : wide_(encoder / "conv", {channels, 3, 7, 7}, {}),
      first_(encoder / "OctConv1_1", channels, out, {.stride = 2}) {}

Octaves Stem::operator()(const at::Tensor& pictures) const {
  if (!pictures.is_cpu()) {
    // Merging saves arithmetic, but takes a hundred more launches, which cost a GPU more.
    const Octaves maps = first_(at::conv2d(pictures, wide_.weight(), wide_.bias(), 1, 3));
    return {activate(maps.high, kSlope), activate(maps.low, kSlope)};
  }
  const Octaves inner = merged(pictures);
  const Octaves top = edge(pictures, 2);
  const Octaves left = edge(pictures, 3);
  const auto joined = [&](at::Tensor Octaves::* band) {
    const at::Tensor maps = (inner.*band).clone(at::MemoryFormat::ChannelsLast);
    maps.select(2, 0).copy_((top.*band).select(2, 0));
    maps.select(3, 0).copy_((left.*band).select(3, 0));
    return activate(maps, kSlope);
  };
  return {joined(&Octaves::high), joined(&Octaves::low)};
}

Octaves Stem::merged(const at::Tensor& pictures) const {
  const auto& [high, low] = first_.weights();
  std::optional<FullPrecision> full_precision(std::in_place);  // The weights then round only once.
  // Output pixel i of the low band sees the picture's 4i-5 to 4i+6. The high band's 2i and 2i+1
  // see nine of those, from the second and from the fourth.
  const at::Tensor nine = at::conv_transpose2d(high, wide_.weight());
  std::vector<at::Tensor> kernels;
  for (const int64_t y : {1, 3}) {
    for (const int64_t x : {1, 3}) {
      kernels.push_back(at::constant_pad_nd(nine, {x, 3 - x, y, 3 - y}));
    }
  }
  const at::Tensor pooled = at::upsample_nearest2d(low, {6, 6}) / 4;
  kernels.push_back(at::conv_transpose2d(pooled, wide_.weight()));
  const at::Tensor bias =
      at::cat({high.sum({2, 3}).mv(wide_.bias()).repeat(4), low.sum({2, 3}).mv(wide_.bias())});
  full_precision.reset();

  const auto in_squares = [](const at::Tensor& x) {
    const at::Tensor squares = x.permute({0, 2, 3, 1}).unflatten(2, {-1, 4}).unflatten(1, {-1, 4});
    return squares.transpose(2, 3).flatten(3).permute({0, 3, 1, 2});
  };
  const at::Tensor both = convolve({{in_squares(at::constant_pad_nd(pictures, {5, 3, 5, 3}))}},
                                   in_squares(at::cat(kernels)), bias, {.border = Border::kNone});
  const auto bands =
      both.permute({0, 2, 3, 1}).split_with_sizes({4 * high.size(0), low.size(0)}, 3);
  const at::Tensor spread = bands[0].unflatten(3, {2, 2, -1}).transpose(2, 3);
  return {spread.flatten(3, 4).flatten(1, 2).permute({0, 3, 1, 2}), bands[1].permute({0, 3, 1, 2})};
}

Octaves Stem::edge(const at::Tensor& pictures, int64_t dim) const {
  const at::Tensor strip =
      at::constant_pad_nd(pictures.narrow(dim, 0, 7), {3, dim == 2 ? 3 : 0, 3, dim == 2 ? 0 : 3});
  return first_(at::conv2d(strip, wide_.weight(), wide_.bias()));
}

}  // namespace lockstep::aesfa
