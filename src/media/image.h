#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "media/format.h"

/// Every function here may be called from any thread. Bytes that cannot be decoded are an
/// `InputError` whose message is the reason alone: the caller knows the name.
namespace lockstep {

struct Image {
  int64_t width = 0;
  int64_t height = 0;
  std::vector<uint8_t> pixels;  ///< RGB bytes of shape [height, width, 3].
};

struct ImageInfo {
  Format format = Format::kUnknown;
  int64_t width = 0;  ///< The width after the orientation is applied.
  int64_t height = 0;
  int orientation = 1;  ///< The EXIF orientation, 1 to 8. From 5 on it swaps the axes.
  int bits = 8;         ///< 16 if `decode_deep_image` would keep more levels than `decode_image`.
};

/// Reads only the headers of a JPEG, PNG, WebP, BMP or TIFF file.
ImageInfo probe_image(std::string_view bytes);

/// Decodes all of a JPEG, PNG, WebP, BMP or TIFF file; damage that would show is an error. The EXIF
/// orientation is applied, transparency is composited over white, 16 bits are rounded to 8, and
/// an animation gives its first frame. Gamma and colour profiles are ignored.
Image decode_image(std::string_view bytes, const DecodeLimits& limits = {});

/// Reads and decodes a file, whose name starts any error.
Image read_image(const fs::path& file, const DecodeLimits& limits = {});

/// Returns the picture as shown, given its stored pixels and EXIF orientation.
Image apply_orientation(Image stored, int orientation);

std::string encode_png(const Image& image);
/// Writes a baseline JPEG with no chroma subsampling. `quality` is 1 to 100.
std::string encode_jpeg(const Image& image, int quality = 95);

}  // namespace lockstep
