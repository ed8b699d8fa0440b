#pragma once

// How the fused convolutions show tensors to their kernels.

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/convolution.h"
#include "kernels/cpu/image_kernels.h"

namespace lockstep {

/// For each position along a padded axis of `size` pixels, the pixel shown there, or -1 for zero.
std::vector<int64_t> padded_axis(int64_t size, int64_t before, int64_t after, Border border);

/// Channels-last maps, and the tables through which a kernel reads them.
class ImageWindow {
 public:
  /// `maps`, upsampled if asked and padded by one pixel, followed by as much nothing as a tile that
  /// overhangs can see.
  ImageWindow(at::Tensor maps, Border border, bool upsampled = false);

  /// The window from `sample` on.
  kernels::Window operator()(int64_t sample = 0) const;
  const at::Tensor& maps() const { return maps_; }

 private:
  at::Tensor maps_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> columns_;
};

at::Tensor channels_last(const at::Tensor& maps);

/// The address of `tensor[index]`, or null if the tensor is undefined.
void* address_of(const at::Tensor& tensor, int64_t index = 0);

/// `tensor`, with zeros after it along `dim` up to a multiple of `kernels::kChannelUnit`.
at::Tensor with_whole_vectors(const at::Tensor& tensor, int64_t dim);

}  // namespace lockstep
