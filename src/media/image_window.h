#pragma once

#include <string_view>

#include "media/resampler.h"

/// These functions turn a picture into the floats of one training sample, doing only the work that
/// the sample needs. Any thread may call them.
namespace lockstep {

/// The picture's part `used`, from `origin`, is resized to `size`, and `window` of that is wanted.
/// The result is what resizing the whole part and then cropping would give.
struct WindowRequest {
  PixelSize picture;  ///< The picture's size after its orientation is applied.
  PixelSize used;
  PixelSize size;
  PixelWindow window;
  bool flip = false;
  ResizeFilter filter = ResizeFilter::kBilinear;
  /// Lets the JPEG decoder shrink by 2, 4 or 8 wherever the filter is still left a factor of 2.
  bool shrink_in_decoder = false;
  ChannelLevels levels;
  PixelSize origin;  ///< The rows above `used`, and the columns to its left.
};

/// Red, green and blue planes of at least the window's size. Strides are in floats.
struct Planes {
  float* data;
  int64_t row_stride;
  int64_t plane_stride;
};

/// Decodes a window of any file that `decode_image` reads, with the same errors. Of a JPEG file
/// only the blocks under the window are reconstructed, and nothing below it is read.
void decode_window(std::string_view file, const WindowRequest& request, const Planes& out);

/// Writes a window of a picture that is given as rows of interleaved RGB.
void rgb_window(const uint8_t* rgb, const WindowRequest& request, const Planes& out);

}  // namespace lockstep
