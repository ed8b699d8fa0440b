#include "media/resize.h"

#include <algorithm>
#include <cmath>

#include "media/resampler.h"

namespace lockstep {
namespace {

double filter_weight(ResizeFilter filter, double distance) {
  const double x = std::abs(distance);
  if (filter == ResizeFilter::kBilinear) return std::max(0.0, 1 - x);
  // The cubic filter is that of Keys (1981), with a = -0.5.
  if (x < 1) return (((1.5 * x) - 2.5) * x * x) + 1;
  return x < 2 ? -0.5 * (x - 1) * (x - 2) * (x - 2) : 0;
}

}  // namespace

PixelSize with_short_side(PixelSize size, int64_t side) {
  if (size.height <= size.width) return {side, size.width * side / size.height};
  return {size.height * side / size.width, side};
}

Taps make_taps(const ResizeAxis& axis, ResizeFilter filter) {
  const double scale = axis.extent / static_cast<double>(axis.size);
  const double stretch = std::max(scale, 1.0);
  const double reach = (filter == ResizeFilter::kBilinear ? 1 : 2) * stretch;
  const auto least = static_cast<int64_t>(axis.origin);
  const auto most = static_cast<int64_t>(std::ceil(axis.origin + axis.extent));
  const auto centre = [&](int64_t i) {
    return axis.origin + ((static_cast<double>(axis.first + i) + 0.5) * scale);
  };
  const auto input_at = [&](double place) {
    return std::clamp(static_cast<int64_t>(std::floor(place + 0.5)), least, most);
  };

  Taps taps;
  taps.first_input = input_at(centre(0) - reach);
  taps.end_input = input_at(centre(axis.count - 1) + reach);
  taps.starts.resize(axis.count);
  taps.lengths.resize(axis.count);
  for (int64_t i = 0; i < axis.count; ++i) {
    const int64_t start = input_at(centre(i) - reach);
    taps.starts[i] = static_cast<int32_t>(start - taps.first_input);
    taps.lengths[i] = static_cast<int32_t>(input_at(centre(i) + reach) - start);
  }
  taps.count = (std::ranges::max(taps.lengths) + 3) / 4 * 4;
  taps.weights.resize(axis.count * taps.count);

  // Rounding the running sum, and not each weight, keeps the total exact and flat areas flat.
  std::vector<double> running(taps.count);
  for (int64_t i = 0; i < axis.count; ++i) {
    const double first = static_cast<double>(taps.first_input + taps.starts[i]) + 0.5 - centre(i);
    double total = 0;
    for (int32_t k = 0; k < taps.lengths[i]; ++k) {
      running[k] = total += filter_weight(filter, (first + k) / stretch);
    }
    const double unit = (1 << Taps::kBits) / total;
    int64_t given = 0;
    for (int32_t k = 0; k < taps.lengths[i]; ++k) {
      const auto due = static_cast<int64_t>(std::floor((running[k] * unit) + 0.5));
      taps.weights[(i * taps.count) + k] = static_cast<int16_t>(due - given);
      given = due;
    }
  }
  return taps;
}

std::vector<uint8_t> resize_rgb(const uint8_t* rgb, PixelSize from, PixelSize to,
                                ResizeFilter filter) {
  const Taps rows = make_taps({static_cast<double>(from.height), to.height, 0, to.height}, filter);
  const Taps columns = make_taps({static_cast<double>(from.width), to.width, 0, to.width}, filter);
  const int64_t stride = from.width * kPixelBytes;
  std::vector<uint8_t> pixels((from.height * stride) + kPixelSlack);
  rgb_to_pixels(rgb, from.height * from.width, pixels.data());
  const uint8_t* first = &pixels[(rows.first_input * stride) + (columns.first_input * kPixelBytes)];

  std::vector<uint8_t> scratch(stride + (columns.count * kPixelBytes) + kPixelSlack);
  std::vector<uint8_t> row((to.width * kPixelBytes) + kPixelSlack);
  std::vector<uint8_t> result(to.height * to.width * 3);
  for (int64_t y = 0; y < to.height; ++y) {
    resample_row(first, stride, rows, columns, y, scratch.data(), row.data());
    for (int64_t x = 0; x < to.width; ++x) {
      std::copy_n(&row[x * kPixelBytes], 3, &result[((y * to.width) + x) * 3]);
    }
  }
  return result;
}

}  // namespace lockstep
