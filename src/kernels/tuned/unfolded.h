#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace lockstep::tuned {

/// A convolution of few input channels, such as a network's first, as products of the weight with
/// bands of unfolded patches. It reads and writes contiguous float32 maps [B, C, H, W].
class UnfoldedConvolution {
 public:
  using Axes = std::array<int64_t, 2>;

  UnfoldedConvolution(const at::Tensor& x, const at::Tensor& weight, Axes stride, Axes padding);

  std::vector<int64_t> output_shape() const {
    return {x_.size(0), weight_.size(0), rows_, columns_};
  }
  /// `bias` may be undefined.
  at::Tensor forward(const at::Tensor& bias) const;
  /// Returns the gradients of the weight and the bias.
  std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& to_output) const;

 private:
  /// Calls `work(sample, first pixel, patches)` for each band of some samples. `patches` has a row
  /// for each tap and then one of ones, and a column for each pixel of the output.
  template <class Work>
  void for_each_band(int64_t begin, int64_t end, const Work& work) const;
  void unfold_row(const float* map, int64_t y, int64_t x, float* to) const;

  at::Tensor x_;
  at::Tensor weight_;
  Axes stride_;
  Axes padding_;
  int64_t rows_;
  int64_t columns_;
  int64_t depth_;
};

}  // namespace lockstep::tuned
