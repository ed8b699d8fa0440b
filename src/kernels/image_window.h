#pragma once

// This header is private to the CPU's implementations of kernels/convolution.h.

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/convolution.h"
#include "kernels/cpu/image_kernels.h"

namespace lockstep {

/// Channels-last maps, and the tables through which a kernel reads them.
class ImageWindow {
 public:
  /// Shows `maps`, upsampled if asked and padded by one pixel, followed by as many zeros as a tile
  /// that overhangs can see.
  ImageWindow(at::Tensor maps, Border border, bool upsampled = false);

  /// Returns the window onto the samples from `sample` on.
  kernels::Window operator()(int64_t sample = 0) const;
  const at::Tensor& maps() const { return maps_; }

 private:
  at::Tensor maps_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> columns_;
};

at::Tensor channels_last(const at::Tensor& maps);

/// Pads `tensor` with zeros along `dim`, up to a multiple of `kernels::kChannelUnit`.
at::Tensor with_whole_vectors(const at::Tensor& tensor, int64_t dim);

/// Implements `convolve` for a 3x3 kernel at stride 1, on float32 or float64 CPU tensors whose
/// shapes agree. The number of threads changes only the last bits of the weight's and the bias's
/// gradients.
at::Tensor winograd_convolve(const std::vector<ConvolutionInput>& inputs, const at::Tensor& weight,
                             const at::Tensor& bias, const ConvolutionStyle& style);

}  // namespace lockstep
