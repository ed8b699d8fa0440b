#include "media/raster_window.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

/// One axis of a request: `used` pixels from `origin` become `size`, of which some are wanted.
struct RasterAxis {
  int64_t origin;
  int64_t used;
  int64_t size;
  int64_t first;
  int64_t count;

  Taps taps(ResizeFilter filter) const {
    return make_taps({static_cast<double>(used), size, first, count, static_cast<double>(origin)},
                     filter);
  }
  int64_t nearest(int64_t i) const {
    return origin + (((2 * (first + i)) + 1) * used / (2 * size));
  }
};

RasterAxis rows_of(const WindowRequest& request) {
  return {request.origin.height, request.used.height, request.size.height, request.window.top,
          request.window.height};
}

RasterAxis columns_of(const WindowRequest& request) {
  return {request.origin.width, request.used.width, request.size.width, request.window.left,
          request.window.width};
}

WindowRequest whole_resize(const Raster& raster, PixelSize to, ResizeFilter filter) {
  const PixelSize from{raster.height, raster.width};
  return {from, from, to, {0, 0, to.height, to.width}, false, filter};
}

void require_raster_size(const Raster& raster, PixelSize expected) {
  if (PixelSize{raster.height, raster.width} == expected) return;
  fail_input("it is {}x{}, not {}x{}", raster.height, raster.width, expected.height,
             expected.width);
}

/// Calls `take(y, x, channel, level)` for all of the window, before its flip. The sums are
/// integers, so they do not depend on the order or the instructions that the compiler chooses.
template <class Take>
void for_each_level(const Raster& picture, const WindowRequest& request, const Take& take) {
  constexpr int64_t kUnit = int64_t{1} << (2 * Taps::kBits);
  const Taps rows = rows_of(request).taps(request.filter);
  const Taps columns = columns_of(request).taps(request.filter);
  const int64_t channels = picture.channels;
  std::vector<int32_t> blended((columns.end_input - columns.first_input) * channels);
  for (int64_t y = 0; y < request.window.height; ++y) {
    std::ranges::fill(blended, 0);
    for (int64_t k = 0; k < rows.lengths[y]; ++k) {
      const int32_t weight = rows.weights[(y * rows.count) + k];
      if (weight == 0) continue;
      const int64_t row = rows.first_input + rows.starts[y] + k;
      const uint16_t* in =
          &picture.samples[((row * picture.width) + columns.first_input) * channels];
      for (size_t i = 0; i < blended.size(); ++i) blended[i] += in[i] * weight;
    }
    for (int64_t x = 0; x < request.window.width; ++x) {
      const int16_t* weights = &columns.weights[x * columns.count];
      for (int64_t c = 0; c < channels; ++c) {
        const int32_t* in = &blended[(columns.starts[x] * channels) + c];
        int64_t sum = 0;
        for (int64_t k = 0; k < columns.lengths[x]; ++k) {
          sum += int64_t{in[k * channels]} * weights[k];
        }
        take(y, x, c, static_cast<float>(std::clamp<int64_t>(sum, 0, 65535 * kUnit)) / kUnit);
      }
    }
  }
}

}  // namespace

void deep_window(const Raster& picture, const WindowRequest& request, const Planes& out) {
  require_raster_size(picture, request.picture);
  ChannelLevels levels = request.levels;
  for (float& divisor : levels.divisor) divisor *= 257;  // 65535 is 255 times this.
  const int64_t copies = 3 / picture.channels;
  for_each_level(picture, request, [&](int64_t y, int64_t x, int64_t channel, float level) {
    float* pixel =
        out.data + (y * out.row_stride) + (request.flip ? request.window.width - 1 - x : x);
    for (int64_t c = channel; c < channel + copies; ++c) {
      pixel[c * out.plane_stride] = (level / levels.divisor[c]) + levels.offset[c];
    }
  });
}

Raster resize_deep(const Raster& picture, PixelSize to, ResizeFilter filter) {
  Raster resized{to.width, to.height, picture.channels, picture.bits};
  resized.samples.reserve(to.height * to.width * picture.channels);
  for_each_level(picture, whole_resize(picture, to, filter),
                 [&](int64_t, int64_t, int64_t, float level) {
                   resized.samples.push_back(static_cast<uint16_t>(std::lrint(level)));
                 });
  return resized;
}

std::vector<uint16_t> mask_window(const Raster& mask, const WindowRequest& request) {
  require_raster_size(mask, request.picture);
  const RasterAxis rows = rows_of(request);
  const RasterAxis columns = columns_of(request);
  std::vector<int64_t> sources(columns.count);
  for (int64_t x = 0; x < columns.count; ++x) sources[x] = columns.nearest(x);
  if (request.flip) std::ranges::reverse(sources);
  std::vector<uint16_t> classes(rows.count * columns.count);
  for (int64_t y = 0; y < rows.count; ++y) {
    const uint16_t* row = &mask.samples[rows.nearest(y) * mask.width];
    for (int64_t x = 0; x < columns.count; ++x) classes[(y * columns.count) + x] = row[sources[x]];
  }
  return classes;
}

Raster resize_mask(const Raster& mask, PixelSize to) {
  return {to.width, to.height, 1, mask.bits, mask_window(mask, whole_resize(mask, to, {}))};
}

}  // namespace lockstep
