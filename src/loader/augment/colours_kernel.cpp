#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "loader/augment/colours.h"
#include "loader/augment/vectorised.h"

namespace lockstep {
namespace {

constexpr std::array<float, 3> kLuma = {0.2989F, 0.587F, 0.114F};

// These take values, not references as std::min does, so that loops over them vectorise.
inline float lesser(float a, float b) {
  return a < b ? a : b;
}
inline float greater(float a, float b) {
  return a > b ? a : b;
}
inline float in_range(float value) {
  return lesser(greater(value, 0), 1);
}

LOCKSTEP_VECTORISED void scale_run(std::span<const float> values, float gain, float offset,
                                   float* out) {
  for (size_t i = 0; i < values.size(); ++i) out[i] = (values[i] * gain) + offset;
}

LOCKSTEP_VECTORISED void scale_in_range(std::span<float> values, float gain, float offset) {
  for (float& value : values) value = in_range((value * gain) + offset);
}

// The lanes fix the order of the additions, whatever the width of the processor's vectors.
LOCKSTEP_VECTORISED double sum_of(std::span<const float> values) {
  constexpr size_t kLanes = 32;
  constexpr size_t kBlock = 64 * kLanes;  // A float holds a sum of 64 closely enough.
  double total = 0;
  for (; values.size() >= kBlock; values = values.subspan(kBlock)) {
    std::array<float, kLanes> sums{};
    for (size_t i = 0; i < kBlock; i += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += values[i + lane];
    }
    total = std::accumulate(sums.begin(), sums.end(), total);
  }
  return std::accumulate(values.begin(), values.end(), total);
}

/// The least and the greatest value. Floats that are not negative are ordered as their bits are,
/// and only a search among integers vectorises.
LOCKSTEP_VECTORISED std::pair<float, float> extremes_of(std::span<const float> values) {
  auto least = std::bit_cast<int32_t>(1.F);
  int32_t most = 0;
  for (const float value : values) {
    least = std::min(least, std::bit_cast<int32_t>(value));
    most = std::max(most, std::bit_cast<int32_t>(value));
  }
  return {std::bit_cast<float>(std::max(least, 0)), std::bit_cast<float>(most)};
}

LOCKSTEP_VECTORISED void saturate(float* __restrict red, float* __restrict green,
                                  float* __restrict blue, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) {
    const float grey =
        ((red[i] * kLuma[0]) + (green[i] * kLuma[1]) + (blue[i] * kLuma[2])) * (1 - factor);
    red[i] = in_range((red[i] * factor) + grey);
    green[i] = in_range((green[i] * factor) + grey);
    blue[i] = in_range((blue[i] * factor) + grey);
  }
}

/// How far a channel lies below the brightest, given the positive hue in sixths from its own zero.
inline float hue_depth(float sixths) {
  const float place = sixths - static_cast<float>(6 * static_cast<int32_t>(sixths * (1.F / 6)));
  return in_range(lesser(place, 4 - place));
}

LOCKSTEP_VECTORISED void turn_hue(float* __restrict red, float* __restrict green,
                                  float* __restrict blue, int64_t count, float sixths) {
  for (int64_t i = 0; i < count; ++i) {
    const float r = red[i];
    const float g = green[i];
    const float b = blue[i];
    const float top = greater(r, greater(g, b));
    const float chroma = top - lesser(r, lesser(g, b));
    const float lean = top == r ? g - b : (top == g ? b - r : r - g);
    const float sector = top == r ? 6.F : (top == g ? 8.F : 10.F);
    const float hue = sector + (lean / greater(chroma, 1e-20F)) + sixths;
    red[i] = top - (chroma * hue_depth(hue + 5));
    green[i] = top - (chroma * hue_depth(hue + 3));
    blue[i] = top - (chroma * hue_depth(hue + 1));
  }
}

/// Blends all but the ends of a row with its blur. `row` has its neighbours above and below it.
LOCKSTEP_VECTORISED void sharpen_row(const float* __restrict row, int64_t width, float factor,
                                     float* __restrict out) {
  const auto three = [](const float* middle) { return middle[-1] + middle[0] + middle[1]; };
  for (int64_t x = 1; x + 1 < width; ++x) {
    const float around = three(row + x - width) + three(row + x) + three(row + x + width);
    const float blurred = (around + (4 * row[x])) * (1.F / 13);
    out[x] = in_range(row[x] + ((blurred - row[x]) * (1 - factor)));
  }
}

LOCKSTEP_VECTORISED void round_down(std::span<float> values, float levels) {
  for (float& value : values) {
    value = static_cast<float>(static_cast<int32_t>(lesser(value * levels, levels - 1))) / levels;
  }
}

LOCKSTEP_VECTORISED void invert_from(std::span<float> values, float threshold) {
  for (float& value : values) value = value >= threshold ? 1 - value : value;
}

void equalize_channel(std::span<float> values) {
  const auto level_of = [](float value) { return static_cast<size_t>(in_range(value) * 255.999F); };
  std::array<int64_t, 256> counts{};
  for (const float value : values) ++counts[level_of(value)];
  // As in Pillow, the pixels of the brightest level do not count towards the step.
  const int64_t brightest = *std::find_if(counts.rbegin(), counts.rend(), std::identity());
  const int64_t step = (std::ssize(values) - brightest) / 255;
  std::array<float, 256> levels{};
  int64_t darker = 0;
  for (int64_t level = 0; level < 256; ++level) {
    const int64_t moved = step == 0 ? level : std::min<int64_t>((darker + (step / 2)) / step, 255);
    levels[level] = static_cast<float>(moved) / 255;
    darker += counts[level];
  }
  for (float& value : values) value = levels[level_of(value)];
}

}  // namespace

void adjust_brightness(const FloatSample& picture, double factor) {
  scale_in_range(picture.all(), static_cast<float>(factor), 0);
}

void adjust_contrast(const FloatSample& picture, double factor) {
  double grey = 0;
  for (int64_t c = 0; c < picture.channels; ++c) {
    const double weight =
        picture.channels == 3 ? kLuma[c] : 1 / static_cast<double>(picture.channels);
    grey += weight * sum_of(picture.channel(c)) / static_cast<double>(picture.area());
  }
  scale_in_range(picture.all(), static_cast<float>(factor),
                 static_cast<float>(grey * (1 - factor)));
}

void adjust_saturation(const FloatSample& picture, double factor) {
  if (picture.channels != 3) return;
  saturate(picture.values, picture.channel(1).data(), picture.channel(2).data(), picture.area(),
           static_cast<float>(factor));
}

void adjust_hue(const FloatSample& picture, double turn) {
  if (picture.channels != 3) return;
  turn_hue(picture.values, picture.channel(1).data(), picture.channel(2).data(), picture.area(),
           static_cast<float>(6 * turn));
}

void adjust_sharpness(const FloatSample& picture, double factor) {
  const auto [height, width] = picture.size;
  std::vector<float> before;
  for (int64_t c = 0; c < picture.channels; ++c) {
    const std::span<float> plane = picture.channel(c);
    before.assign(plane.begin(), plane.end());
    for (int64_t y = 1; y + 1 < height; ++y) {
      sharpen_row(&before[y * width], width, static_cast<float>(factor), &plane[y * width]);
    }
  }
}

void posterize(const FloatSample& picture, int64_t bits) {
  round_down(picture.all(), static_cast<float>(int64_t{1} << bits));
}

void solarize(const FloatSample& picture, double threshold) {
  invert_from(picture.all(), static_cast<float>(threshold));
}

void autocontrast(const FloatSample& picture) {
  for (int64_t c = 0; c < picture.channels; ++c) {
    const auto [least, most] = extremes_of(picture.channel(c));
    // A flat channel stays as it is, also where earlier steps left rounding errors in it.
    if (most - least < 1e-6F) continue;
    scale_in_range(picture.channel(c), 1 / (most - least), -least / (most - least));
  }
}

void equalize(const FloatSample& picture) {
  for (int64_t c = 0; c < picture.channels; ++c) equalize_channel(picture.channel(c));
}

void scale_values(std::span<const float> values, float gain, float offset, float* out) {
  scale_run(values, gain, offset, out);
}

}  // namespace lockstep
