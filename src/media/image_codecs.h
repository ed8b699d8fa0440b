#pragma once

#include <cstdint>
#include <string_view>

#include "media/image.h"

/// The decoders behind `decode_image` give sizes and pixels as stored, before the
/// orientation; a decoder is called only once its probe's size has been checked.
namespace lockstep {

ImageInfo probe_jpeg(std::string_view bytes);
ImageInfo probe_png(std::string_view bytes);
ImageInfo probe_webp(std::string_view bytes);
ImageInfo probe_bmp(std::string_view bytes);

Image decode_jpeg(std::string_view bytes);
Image decode_png(std::string_view bytes);
Image decode_webp(std::string_view bytes);
Image decode_bmp(std::string_view bytes);

/// Returns the orientation in an EXIF block, or 1 if it has none or is malformed, as viewers do.
int exif_orientation(std::string_view exif);

/// Turns RGBA pixels into RGB ones, in place.
void composite_over_white(Image& image);

/// Returns x / 255, rounded, for a product of two bytes.
inline uint8_t divide_by_255(unsigned x) {
  return static_cast<uint8_t>((x + 127) / 255);
}

}  // namespace lockstep
