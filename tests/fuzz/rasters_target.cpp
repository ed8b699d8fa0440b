// An input is read as a mask, as a 16-bit picture and as an 8-bit one. That covers our walk over a
// TIFF file's pages, strips and tiles, and the unpacking of its samples.
#include <algorithm>

#include "fuzz/target.h"
#include "media/image.h"
#include "media/raster.h"

namespace lockstep::fuzz {
namespace {

void require_sound_raster(const Raster& raster, std::string_view input) {
  const ImageInfo info = probe_image(input);
  require(raster.width == info.width && raster.height == info.height, "the probe tells the size");
  require(raster.width * raster.height <= kSmallLimits.max_pixels, "the size is within the limits");
  require(std::ssize(raster.samples) == raster.width * raster.height * raster.channels,
          "the samples fill the size");
  require(std::ranges::max(raster.samples) < 1 << raster.bits, "the samples fit their bits");
}

bool run_rasters(std::string_view input) {
  Raster raster;
  const bool is_mask = accepts([&] { raster = decode_mask(input, kSmallLimits); });
  if (is_mask) {
    require_sound_raster(raster, input);
    require(decode_mask(encode_raster_png(raster)).samples == raster.samples, "a mask reads back");
  }
  const bool is_deep = accepts([&] { raster = decode_deep_image(input, kSmallLimits); });
  if (is_deep) {
    require_sound_raster(raster, input);
    require(decode_deep_image(encode_raster_png(raster)).samples == raster.samples,
            "a picture reads back");
  }
  const bool is_picture =
      sniff_format(input) == Format::kTiff && accepts([&] { decode_image(input, kSmallLimits); });
  return is_mask || is_deep || is_picture;
}

/// A tag of one short number, or of several that lie at `value`.
struct SeedTag {
  uint64_t name;
  uint64_t value;
  uint64_t count = 1;
};

// The picture is 3x2. Every strip, tile and palette is the same zeros at byte 8.
std::string tiff_seed(uint64_t bits, uint64_t colours, uint64_t channels,
                      std::vector<SeedTag> tags) {
  constexpr uint64_t kZeros = 256;
  const bool is_tiled = std::ranges::count(tags, 322, &SeedTag::name) > 0;
  tags.insert(tags.end(), {{256, 3}, {257, 2}, {258, bits}, {262, colours}, {277, channels}});
  tags.insert(tags.end(), {{is_tiled ? 324U : 273U, 8}, {is_tiled ? 325U : 279U, kZeros}});
  std::ranges::sort(tags, {}, &SeedTag::name);
  std::string file =
      "II" + little(2, {42, 8 + kZeros, 0}) + std::string(kZeros, '\0') + little(2, {tags.size()});
  for (const SeedTag& tag : tags)
    file += little(2, {tag.name, 3}) + little(4, {tag.count, tag.value});
  return file + little(4, {0});
}

std::vector<std::string> raster_seeds() {
  return {tiff_seed(8, 1, 1, {{259, 1}, {278, 2}, {284, 1}}),
          tiff_seed(12, 0, 1, {{274, 6}}),
          tiff_seed(16, 2, 4, {{338, 2}}),
          tiff_seed(4, 3, 1, {{320, 8, 48}}),
          tiff_seed(32, 1, 1, {{339, 2}}),
          tiff_seed(8, 5, 4, {}),
          tiff_seed(8, 1, 1, {{259, 32773}}),
          tiff_seed(1, 1, 1, {{322, 16}, {323, 16}}),
          encode_raster_png({3, 1, 1, 8, {0, 7, 255}}),
          encode_raster_png({1, 2, 3, 16, {1, 2, 3, 4, 5, 65535}})};
}

}  // namespace

Target rasters_target() {
  using namespace std::string_view_literals;
  return {"rasters",
          run_rasters,
          raster_seeds,
          {"II*\0"sv, "MM\0*"sv, "II+\0\x08\0"sv, "\xfe\0\4\0"sv, "\x1c\1\3\0"sv, "\x3d\1\3\0"sv,
           "\x52\1\3\0"sv, "\xff\xff\xff\x7f", "\xff\xff\xff\xff", "tRNS", "PLTE"}};
}

}  // namespace lockstep::fuzz
