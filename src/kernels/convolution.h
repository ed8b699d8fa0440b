#pragma once

// 2-D convolutions together with their padding, upsampling and activation. Maps are [B, C, H, W] in
// any memory layout; channels-last is the fastest. On the CPU 3x3 kernels run fused, and no padded
// or upsampled map is ever made; everything else is composed from ATen's operators.

#include <ATen/core/Tensor.h>

#include <vector>

namespace lockstep {

enum class Border {
  kReflect,  ///< Mirrored about the edge's own pixel, as often as is needed.
  kZeros,
  kNone,  ///< No padding: the output is smaller.
};

struct ConvolutionInput {
  at::Tensor maps;
  bool upsampled = false;  ///< Each pixel counts as 2x2.
};

struct ConvolutionStyle {
  Border border = Border::kReflect;
  int64_t stride = 1;
  double slope = 1;  ///< The slope of a final leaky ReLU: 1 is none, and 0 a ReLU.
};

/// Convolves `inputs`, taken as the channels of one map, with `weight` [out, all channels, k, k].
/// k is odd; `bias` [out] may be undefined.
at::Tensor convolve(const std::vector<ConvolutionInput>& inputs, const at::Tensor& weight,
                    const at::Tensor& bias, const ConvolutionStyle& style);

/// A convolution with reflected borders in groups of d channels. `kernels` is [B, C, d, k, k] and
/// `bias`, unless undefined, [B, C]; with 1 in place of B in both, all samples share them.
at::Tensor convolve_groups(const at::Tensor& x, const at::Tensor& kernels, const at::Tensor& bias,
                           int64_t stride = 1, double slope = 1);

/// Pads the last two dimensions as `Border::kReflect` does, by {left, right, top, bottom}.
at::Tensor reflect_pad(const at::Tensor& x, at::IntArrayRef padding);

/// A leaky ReLU that overwrites `x`.
at::Tensor activate(at::Tensor x, double slope);

/// A leaky ReLU of high + low, where each pixel of `low` counts as 2x2.
at::Tensor add_upsampled(const at::Tensor& high, const at::Tensor& low, double slope);

}  // namespace lockstep
