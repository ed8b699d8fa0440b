#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

struct PixelSize {
  int64_t height = 0;
  int64_t width = 0;

  bool operator==(const PixelSize&) const = default;
};

struct PixelWindow {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;

  bool operator==(const PixelWindow&) const = default;
};

/// Resizing is antialiased: the filter widens as the picture shrinks, as in Pillow and torchvision.
enum class ResizeFilter : uint8_t { kBilinear, kBicubic };

/// Scales `size` so that its short side is `side`. The long side is rounded down.
PixelSize with_short_side(PixelSize size, int64_t side);

/// Resizes rows of interleaved 8-bit RGB, with the same result on every processor and thread.
std::vector<uint8_t> resize_rgb(const uint8_t* rgb, PixelSize from, PixelSize to,
                                ResizeFilter filter = ResizeFilter::kBilinear);

}  // namespace lockstep
