#include "media/image.h"

#include <algorithm>
#include <cstring>

#include "media/bytes.h"
#include "media/image_codecs.h"

namespace lockstep {
namespace {

struct ImageCodec {
  ImageInfo (*probe)(std::string_view);
  Image (*decode)(std::string_view, const DecodeLimits&);
};

// These formats state no size but the picture's, which has been checked.
template <Image (*kDecode)(std::string_view)>
Image decode_checked(std::string_view bytes, const DecodeLimits& /*limits*/) {
  return kDecode(bytes);
}

ImageCodec image_codec_for(std::string_view bytes) {
  if (bytes.empty()) fail_input("empty: the file has no bytes");
  switch (const Format format = sniff_format(bytes)) {
    case Format::kJpeg:
      return {probe_jpeg, decode_checked<decode_jpeg>};
    case Format::kPng:
      return {probe_png, decode_checked<decode_png>};
    case Format::kWebp:
      return {probe_webp, decode_checked<decode_webp>};
    case Format::kBmp:
      return {probe_bmp, decode_checked<decode_bmp>};
    case Format::kTiff:
      return {probe_tiff, decode_tiff};
    default:
      fail_input(
          "unsupported: its format is {}, and a picture must be JPEG, PNG, WebP, BMP or TIFF",
          format_name(format));
  }
}

}  // namespace

void check_image_size(const ImageInfo& info, const DecodeLimits& limits) {
  if (info.width < 1 || info.height < 1) {
    fail_input("empty: its header states {}x{} pixels", info.width, info.height);
  }
  const double pixels = static_cast<double>(info.width) * static_cast<double>(info.height);
  if (pixels > static_cast<double>(limits.max_pixels)) {
    fail_input("too large: {}x{} is {:.6g} megapixels, and the limit is {:g} (--max-megapixels)",
               info.width, info.height, pixels / 1e6, static_cast<double>(limits.max_pixels) / 1e6);
  }
  check_byte_limit("its pixels take", 3 * pixels, limits);
}

int exif_orientation(std::string_view exif) {
  constexpr uint64_t kOrientationTag = 0x112;
  constexpr uint64_t kLongType = 4;
  constexpr size_t kEntrySize = 12;
  if (exif.starts_with("Exif")) exif.remove_prefix(std::min<size_t>(6, exif.size()));
  if (exif.size() < 8 || !(exif.starts_with("II") || exif.starts_with("MM"))) return 1;
  const auto field = [&](size_t at, size_t size) {
    return integer_at(exif, at, size, exif[0] == 'M');
  };
  const size_t directory = field(4, 4);
  if (directory + 2 > exif.size()) return 1;
  const size_t end = std::min(exif.size(), directory + 2 + (kEntrySize * field(directory, 2)));
  for (size_t at = directory + 2; at + kEntrySize <= end; at += kEntrySize) {
    if (field(at, 2) != kOrientationTag) continue;
    const uint64_t value = field(at + 8, field(at + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

void composite_over_white(Image& image) {
  const int64_t count = image.width * image.height;
  uint8_t* pixels = image.pixels.data();
  for (int64_t i = 0; i < count; ++i) {
    const unsigned alpha = pixels[(4 * i) + 3];
    for (int64_t c = 0; c < 3; ++c) {
      pixels[(3 * i) + c] = divide_by_255((pixels[(4 * i) + c] * alpha) + (255 * (255 - alpha)));
    }
  }
  image.pixels.resize(3 * count);
}

template <int64_t kBytes>
void turn_pixels(const void* stored, int64_t width, int64_t height, int orientation, void* shown) {
  // The shown picture begins at the stored pixel `start`, and steps by `along` and `down`.
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const int64_t start = (from_right ? width - 1 : 0) + (from_bottom ? (height - 1) * width : 0);
  int64_t along = from_right ? -1 : 1;
  int64_t down = from_bottom ? -width : width;
  if (orientation >= 5) {
    std::swap(along, down);
    std::swap(width, height);
  }
  // The copy goes in strips, so that a transposition reads from the cache.
  constexpr int64_t kStrip = 128;
  for (int64_t left = 0; left < width; left += kStrip) {
    const int64_t right = std::min(left + kStrip, width);
    for (int64_t y = 0; y < height; ++y) {
      char* row = static_cast<char*>(shown) + (kBytes * y * width);
      const char* source = static_cast<const char*>(stored) + (kBytes * (start + (y * down)));
      for (int64_t x = left; x < right; ++x)
        std::memcpy(row + (kBytes * x), source + (kBytes * x * along), kBytes);
    }
  }
}

template void turn_pixels<2>(const void*, int64_t, int64_t, int, void*);
template void turn_pixels<6>(const void*, int64_t, int64_t, int, void*);

Image apply_orientation(Image stored, int orientation) {
  if (orientation == 1) return stored;
  Image shown{stored.width, stored.height, std::vector<uint8_t>(stored.pixels.size())};
  if (orientation >= 5) std::swap(shown.width, shown.height);
  turn_pixels<3>(stored.pixels.data(), stored.width, stored.height, orientation,
                 shown.pixels.data());
  return shown;
}

ImageInfo probe_image(std::string_view bytes) {
  ImageInfo info = image_codec_for(bytes).probe(bytes);
  if (info.orientation >= 5) std::swap(info.width, info.height);
  return info;
}

Image decode_image(std::string_view bytes, const DecodeLimits& limits) {
  const ImageCodec codec = image_codec_for(bytes);
  const ImageInfo info = codec.probe(bytes);
  check_image_size(info, limits);
  return apply_orientation(codec.decode(bytes, limits), info.orientation);
}

Image read_image(const fs::path& file, const DecodeLimits& limits) {
  return decode_file(file, [&](auto& in) { return decode_image(read_media(in, limits), limits); });
}

}  // namespace lockstep
