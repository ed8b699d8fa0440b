#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "media/resize.h"

/// These steps of a resize serve callers that want only a window of the result. Pixels are four
/// bytes, R, G, B and one unused, and all arithmetic is in integers.
namespace lockstep {

inline constexpr int64_t kPixelBytes = 4;
/// Kernels read and write whole vectors: every buffer of pixels has this many spare bytes after it.
inline constexpr int64_t kPixelSlack = 64;

/// The filter weights along one axis.
struct Taps {
  static constexpr int kBits = 14;  ///< Each output's weights add up to 1 << kBits.

  int64_t count = 0;             ///< The taps of each output, padded to a multiple of 4.
  std::vector<int32_t> starts;   ///< Each output's first input, counted from `first_input`.
  std::vector<int32_t> lengths;  ///< Each output's inputs, without the padding.
  std::vector<int16_t> weights;  ///< The weights, [outputs, count], padded with zeros.
  int64_t first_input = 0;       ///< The inputs that are used: [first_input, end_input).
  int64_t end_input = 0;
};

/// One axis of a resize: `extent` inputs become `size` outputs, of which some are wanted.
struct ResizeAxis {
  double extent = 0;  ///< The input length, fractional if a decoder has shrunk the picture.
  int64_t size = 0;
  int64_t first = 0;
  int64_t count = 0;
  double origin = 0;  ///< Where the extent begins among the inputs.
};

Taps make_taps(const ResizeAxis& axis, ResizeFilter filter);

enum class Instructions : uint8_t { kBest, kPortable };

/// Writes output row `y`. `pixels` is input (rows.first_input, columns.first_input), `stride` is in
/// bytes, and `scratch` has room for one row of the inputs in use and `columns.count` pixels more.
void resample_row(const uint8_t* pixels, int64_t stride, const Taps& rows, const Taps& columns,
                  int64_t y, uint8_t* scratch, uint8_t* out,
                  Instructions instructions = Instructions::kBest);

void rgb_to_pixels(const uint8_t* rgb, int64_t count, uint8_t* pixels);

/// A channel's byte becomes the float byte / divisor + offset.
struct ChannelLevels {
  std::array<float, 3> divisor = {255, 255, 255};
  std::array<float, 3> offset = {0, 0, 0};
};

/// Writes a row of pixels into three planes that lie `plane_stride` floats apart.
void pixels_to_planes(const uint8_t* pixels, int64_t count, bool reversed,
                      const ChannelLevels& levels, float* out, int64_t plane_stride);

}  // namespace lockstep
