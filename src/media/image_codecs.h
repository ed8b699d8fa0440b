#pragma once

#include <cstdint>
#include <string_view>

#include "media/image.h"
#include "media/raster.h"

/// The decoders behind `decode_image` give sizes and pixels as stored, before the
/// orientation; a decoder is called only once its probe's size has been checked.
namespace lockstep {

ImageInfo probe_jpeg(std::string_view bytes);
ImageInfo probe_png(std::string_view bytes);
ImageInfo probe_webp(std::string_view bytes);
ImageInfo probe_bmp(std::string_view bytes);
ImageInfo probe_tiff(std::string_view bytes);

Image decode_jpeg(std::string_view bytes);
Image decode_png(std::string_view bytes);
Image decode_webp(std::string_view bytes);
Image decode_bmp(std::string_view bytes);
Image decode_tiff(std::string_view bytes, const DecodeLimits& limits);
/// Gives a palette's indices as grey levels, and a file without a palette as it is.
Image decode_bmp_indices(std::string_view bytes);

/// A picture is grey or RGB, at the full scale of its bits. A mask has the file's own numbers and
/// channels, of which the second or the fourth is alpha.
enum class RasterUse : uint8_t { kPicture, kMask };

Raster decode_png_raster(std::string_view bytes, RasterUse use, const DecodeLimits& limits);
Raster decode_tiff_raster(std::string_view bytes, RasterUse use, const DecodeLimits& limits);

inline constexpr std::string_view kLossyMask =
    "lossy: JPEG compression changes the numbers at every edge, so they are not classes; save the "
    "mask as a palette or grey PNG";

void check_image_size(const ImageInfo& info, const DecodeLimits& limits);
inline void check_raster_size(int64_t width, int64_t height, int64_t channels,
                              const DecodeLimits& limits) {
  check_byte_limit("its pixels take",
                   static_cast<double>(width) * static_cast<double>(height * channels * 2), limits);
}

/// Copies stored pixels of `kBytes` each, which may be 2 or 6, into the order of their showing.
template <int64_t kBytes>
void turn_pixels(const void* stored, int64_t width, int64_t height, int orientation, void* shown);

/// Returns the orientation in an EXIF block, or 1 if it has none or is malformed, as viewers do.
int exif_orientation(std::string_view exif);

/// Turns RGBA pixels into RGB ones, in place.
void composite_over_white(Image& image);
/// Removes a raster's alpha, if it has one, in the same way.
void composite_over_white(Raster& raster, bool premultiplied);

/// Returns x / 255, rounded, for a product of two bytes.
inline uint8_t divide_by_255(unsigned x) {
  return static_cast<uint8_t>((x + 127) / 255);
}

}  // namespace lockstep
