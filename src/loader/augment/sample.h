#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "media/resize.h"

namespace lockstep {

/// An affine change of a picture that keeps its size.
struct PictureWarp {
  /// The result's point (x, y) shows the source's (m0 x + m1 y + m2, m3 x + m4 y + m5). The origin
  /// is the top left corner, so the first pixel's centre is (0.5, 0.5).
  std::array<double, 6> matrix = {1, 0, 0, 0, 1, 0};
  bool bilinear = false;
  std::vector<double> fill = {0};  ///< What lies outside the source: one value, or one a channel.
};

/// One sample without its padding, as contiguous floats [channels, height, width] that it does not
/// own. Audio is one row high.
struct FloatSample {
  float* values = nullptr;
  int64_t channels = 0;
  PixelSize size;
  /// A shift by a multiple of this is a whole number of pixels in every partner too.
  int64_t unit = 1;
  std::vector<PictureWarp> warps;  ///< `warp_sample` notes these, and partners repeat them.

  int64_t area() const { return size.height * size.width; }
  std::span<float> all() const { return {values, values + (channels * area())}; }
  std::span<float> channel(int64_t index) const { return all().subspan(index * area(), area()); }
};

}  // namespace lockstep
