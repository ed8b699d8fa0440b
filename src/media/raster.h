#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "media/format.h"

/// Masks and 16-bit pictures. Every function here may be called from any thread. Bytes that cannot
/// be decoded are an `InputError` whose message is the reason alone: the caller knows the name.
namespace lockstep {

struct Raster {
  int64_t width = 0;
  int64_t height = 0;
  int64_t channels = 1;           ///< 1 for grey and for masks, 3 for RGB.
  int bits = 8;                   ///< 8 if no sample can exceed 255, and otherwise 16.
  std::vector<uint16_t> samples;  ///< The shape is [height, width, channels].
};

/// Decodes a PNG or TIFF file whose `probe_image` gives more than 8 bits, by the rules of
/// `decode_image`, but at a full scale of 65535.
Raster decode_deep_image(std::string_view bytes, const DecodeLimits& limits = {});

/// Decodes the class numbers of a PNG, TIFF or BMP file: the indices of a palette, or grey levels
/// as they are stored. The orientation is applied. Colour, transparency and loss are errors.
Raster decode_mask(std::string_view bytes, const DecodeLimits& limits = {});

/// Writes a grey or RGB PNG file of the raster's bits.
std::string encode_raster_png(const Raster& raster);

}  // namespace lockstep
