#include "media/raster.h"

#include <algorithm>

#include "media/image_codecs.h"

namespace lockstep {
namespace {

Raster upright(Raster stored, int orientation) {
  if (orientation == 1) return stored;
  Raster shown{stored.width, stored.height, stored.channels, stored.bits,
               std::vector<uint16_t>(stored.samples.size())};
  if (orientation >= 5) std::swap(shown.width, shown.height);
  const auto turn = stored.channels == 1 ? turn_pixels<2> : turn_pixels<6>;
  turn(stored.samples.data(), stored.width, stored.height, orientation, shown.samples.data());
  return shown;
}

// Keeps the one number of each pixel, which must be grey and opaque.
void keep_classes(Raster& raster) {
  const int64_t channels = raster.channels;
  const int64_t count = raster.width * raster.height;
  const int opaque = (1 << raster.bits) - 1;
  for (int64_t i = 0; channels > 1 && i < count; ++i) {
    const uint16_t* pixel = &raster.samples[i * channels];
    if (channels >= 3 && (pixel[0] != pixel[1] || pixel[0] != pixel[2])) {
      fail_input(
          "colour: the pixel in row {}, column {} is ({}, {}, {}), but a mask holds class numbers; "
          "map each colour to its class, and save a palette or grey PNG",
          i / raster.width, i % raster.width, pixel[0], pixel[1], pixel[2]);
    }
    if (channels % 2 == 0 && pixel[channels - 1] != opaque) {
      fail_input(
          "transparent: the pixel in row {}, column {} has an alpha of {}, so its class is "
          "unclear; save a palette or grey PNG of class numbers",
          i / raster.width, i % raster.width, pixel[channels - 1]);
    }
    raster.samples[i] = pixel[0];
  }
  raster.samples.resize(count);
  raster.channels = 1;
  if (raster.bits == 16 && std::ranges::max(raster.samples) <= 255) raster.bits = 8;
}

Raster stored_mask(std::string_view bytes, Format format, const DecodeLimits& limits) {
  if (format == Format::kPng) return decode_png_raster(bytes, RasterUse::kMask, limits);
  if (format == Format::kTiff) return decode_tiff_raster(bytes, RasterUse::kMask, limits);
  const Image image = decode_bmp_indices(bytes);
  return {image.width, image.height, 3, 8, {image.pixels.begin(), image.pixels.end()}};
}

}  // namespace

void composite_over_white(Raster& raster, bool premultiplied) {
  if (raster.channels % 2 == 1) return;
  const int64_t colours = raster.channels - 1;
  const int64_t count = raster.width * raster.height;
  const int64_t white = (1 << raster.bits) - 1;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t alpha = raster.samples[(i * raster.channels) + colours];
    for (int64_t c = 0; c < colours; ++c) {
      const int64_t level = raster.samples[(i * raster.channels) + c];
      const int64_t shown = premultiplied ? level : ((level * alpha) + (white / 2)) / white;
      raster.samples[(i * colours) + c] =
          static_cast<uint16_t>(std::min(shown + white - alpha, white));
    }
  }
  raster.samples.resize(count * colours);
  raster.channels = colours;
}

Raster decode_deep_image(std::string_view bytes, const DecodeLimits& limits) {
  const ImageInfo info = probe_image(bytes);
  if (info.bits <= 8) fail_input("it has {} bits a sample, not 16", info.bits);
  check_image_size(info, limits);
  const auto decode = info.format == Format::kPng ? decode_png_raster : decode_tiff_raster;
  return upright(decode(bytes, RasterUse::kPicture, limits), info.orientation);
}

Raster decode_mask(std::string_view bytes, const DecodeLimits& limits) {
  const Format format = sniff_format(bytes);
  if (format == Format::kJpeg) fail_input("{}", kLossyMask);
  if (!bytes.empty() && format != Format::kPng && format != Format::kTiff &&
      format != Format::kBmp) {
    fail_input("unsupported: its format is {}, and a mask must be PNG, TIFF or BMP",
               format_name(format));
  }
  const ImageInfo info = probe_image(bytes);
  check_image_size(info, limits);
  Raster mask = stored_mask(bytes, format, limits);
  keep_classes(mask);
  return upright(std::move(mask), info.orientation);
}

}  // namespace lockstep
