// Most convolutions are faster on channels-last maps. A channels-first map is transposed on
// the way in and out, since the user's code may take a view of the result.
#include <ATen/ATen.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>

#include <algorithm>

#include "core/tensor/gradient_buffer.h"
#include "core/tensor/parallel.h"
#include "kernels/tuned/operators.h"
#include "kernels/tuned/unfolded.h"
#include "kernels/winograd_passes.h"

namespace lockstep::tuned {
namespace {

constexpr int64_t kLeastChannels = 16;
constexpr int64_t kLeastPixels = 256;  // Fewer, over all samples, do not repay any of this.

bool is_channels_last(const at::Tensor& maps) {
  return maps.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
}

// Returns maps [B, C, H, W] in the given layout.
at::Tensor in_layout(const at::Tensor& maps, bool last) {
  const auto format = last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  const auto other = last ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
  if (maps.is_contiguous(format) && maps.is_contiguous(other)) {
    // Such maps lie alike in both, but their strides still choose the next operator's layout.
    const auto strides = last ? c10::get_channels_last_strides_2d(maps.sizes())
                              : at::detail::defaultStrides(maps.sizes());
    return maps.as_strided(maps.sizes(), strides);
  }
  if (maps.is_contiguous(format) || !maps.is_contiguous(other)) return maps.contiguous(format);
  at::Tensor result = at::empty(maps.sizes(), maps.options(), format);
  const kernels::Kernels& loops = cpu_kernels(maps);
  const int64_t pixels = maps.size(2) * maps.size(3);
  const int64_t rows = last ? maps.size(1) : pixels;
  const int64_t columns = last ? pixels : maps.size(1);
  parallel_ranges(maps.size(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      loops.transpose({address_of(maps, i), rows, columns, columns},
                      {address_of(result, i), columns, rows, rows});
    }
  });
  return result;
}

bool all_are(c10::SymIntArrayRef sizes, int64_t value) {
  return !sizes.empty() && sizes.size() <= 2 &&
         std::ranges::all_of(sizes, [&](const c10::SymInt& size) { return size == value; });
}

UnfoldedConvolution::Axes as_axes(c10::SymIntArrayRef sizes) {
  return {sizes.front().expect_int(), sizes.back().expect_int()};
}

bool suits_unfolding(const at::Tensor& x, const at::Tensor& weight, c10::SymIntArrayRef stride,
                     c10::SymIntArrayRef padding) {
  constexpr int64_t kMostTaps = 256;
  const auto is_at_least = [](c10::SymIntArrayRef sizes, int64_t least) {
    return (sizes.size() == 1 || sizes.size() == 2) && sizes.front() >= least &&
           sizes.back() >= least;
  };
  return x.size(1) < kLeastChannels && weight.numel() <= kMostTaps * weight.size(0) &&
         x.size(2) * x.size(3) >= kLeastPixels && x.size(2) >= weight.size(2) &&
         x.size(3) >= weight.size(3) && is_at_least(stride, 1) && is_at_least(padding, 0);
}

enum class Method : uint8_t { kAten, kUnfolded, kChannelsLast, kWinograd };

Method choose_method(const at::Tensor& x, const at::Tensor& weight, c10::SymIntArrayRef stride,
                     c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
                     const c10::SymInt& groups) {
  if (transposed || groups != 1 || x.dim() != 4 || weight.dim() != 4 ||
      x.size(1) != weight.size(1) || x.numel() < kLeastPixels * x.size(1) ||
      weight.size(0) < kLeastChannels || !are_tunable({x, weight}))
    return Method::kAten;
  const int64_t side = std::min(x.size(2), x.size(3));
  const auto is_whole = [](int64_t channels) {
    return channels >= kLeastChannels && channels % kernels::kChannelUnit == 0;
  };
  if (weight.size(2) == 3 && weight.size(3) == 3 && all_are(stride, 1) && all_are(dilation, 1) &&
      (all_are(padding, 1) ? side >= 4 : all_are(padding, 0) && side >= 6) &&
      is_whole(weight.size(0)) && is_whole(weight.size(1)))
    return Method::kWinograd;
  const bool is_first = !is_channels_last(x) && !is_channels_last(weight);
  if (is_first && all_are(dilation, 1) && suits_unfolding(x, weight, stride, padding))
    return Method::kUnfolded;
  return is_first && x.size(1) >= kLeastChannels && side > 1 ? Method::kChannelsLast
                                                             : Method::kAten;
}

Border border_of(c10::SymIntArrayRef padding) {
  return all_are(padding, 1) ? Border::kZeros : Border::kNone;
}

std::vector<int64_t> winograd_shape(const at::Tensor& x, const at::Tensor& weight, Border border) {
  const int64_t lost = border == Border::kNone ? 2 : 0;
  return {x.size(0), weight.size(0), x.size(2) - lost, x.size(3) - lost};
}

}  // namespace

Optional convolution(const at::Tensor& x, const at::Tensor& weight, const Optional& bias,
                     c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                     c10::SymIntArrayRef dilation, bool transposed,
                     c10::SymIntArrayRef output_padding, const c10::SymInt& groups) {
  const Method method = choose_method(x, weight, stride, padding, dilation, transposed, groups);
  at::Tensor offsets = bias.value_or(at::Tensor());
  if (method == Method::kAten ||
      (offsets.defined() && !(are_tunable({offsets}) && offsets.sizes().equals({weight.size(0)}))))
    return {};
  if (method == Method::kUnfolded)
    return UnfoldedConvolution(x, weight, as_axes(stride), as_axes(padding)).forward(offsets);
  const at::Tensor maps = in_layout(x, true);
  if (method == Method::kChannelsLast) {
    return in_layout(at::compositeexplicitautograd::convolution_symint(
                         maps, weight, bias, stride, padding, dilation, false, output_padding, 1),
                     false);
  }
  if (offsets.defined()) offsets = offsets.contiguous();
  const Border border = border_of(padding);
  const at::Tensor output =
      at::empty(winograd_shape(x, weight, border), x.options(), at::MemoryFormat::ChannelsLast);
  winograd_forward({maps, {0}, border}, weight, {address_of(offsets)}, output);
  return in_layout(output, is_channels_last(x) || is_channels_last(weight));
}

Triple convolution_backward(const at::Tensor& to_output, const at::Tensor& x,
                            const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes,
                            c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                            c10::SymIntArrayRef dilation, bool transposed,
                            c10::SymIntArrayRef output_padding, const c10::SymInt& groups,
                            std::array<bool, 3> wanted) {
  const Method method = choose_method(x, weight, stride, padding, dilation, transposed, groups);
  if (method == Method::kAten || to_output.dim() != 4 || !are_tunable({to_output})) return {};
  if (method == Method::kUnfolded) {
    const UnfoldedConvolution unfolded(x, weight, as_axes(stride), as_axes(padding));
    if (wanted[0] || !wanted[1] || !to_output.sizes().equals(unfolded.output_shape())) return {};
    const auto [to_weight, to_bias] = unfolded.backward(to_output);
    return {{at::Tensor(), to_weight, wanted[2] ? to_bias : at::Tensor()}};
  }
  if (method == Method::kChannelsLast) {
    auto [to_x, to_weight, to_bias] = at::compositeexplicitautograd::convolution_backward_symint(
        in_layout(to_output, true), in_layout(x, true), weight, bias_sizes, stride, padding,
        dilation, false, output_padding, 1, wanted);
    return {{wanted[0] ? in_layout(to_x, false) : at::Tensor(),
             wanted[1] ? gradient_buffer(weight).copy_(to_weight) : at::Tensor(), to_bias}};
  }
  const Border border = border_of(padding);
  if (!to_output.sizes().equals(winograd_shape(x, weight, border))) return {};
  const bool last = is_channels_last(x) || is_channels_last(weight);
  WinogradBackward pass{.weight = weight, .gradient = {in_layout(to_output, true), Border::kNone}};
  at::Tensor to_x;
  if (wanted[0]) {
    to_x = at::empty(x.sizes(), x.options(), at::MemoryFormat::ChannelsLast).zero_();
    pass.input_gradients = {to_x, {0}, border};
  }
  if (wanted[1]) {
    pass.inputs = {in_layout(x, true), {0}, border};
    pass.weight_gradient = gradient_buffer(weight);
  }
  const at::Tensor to_bias = pass.run();
  return {{wanted[0] ? in_layout(to_x, last) : to_x,
           wanted[1] ? in_layout(pass.weight_gradient, last) : at::Tensor(),
           wanted[2] ? to_bias : at::Tensor()}};
}

}  // namespace lockstep::tuned
