#include "store/item.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/shape_limits.h"
#include "store/numbers.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 4> kKindNames = {"audio", "image", "array", "mask"};

// Both tables are in the order of `Encoding`.
constexpr std::array<std::string_view, 17> kEncodingNames = {
    "bool",    "uint8",   "int8",    "uint16", "int16", "uint32", "int32", "uint64", "int64",
    "float16", "float32", "float64", "jpeg",   "png",   "webp",   "bmp",   "png16"};
constexpr std::array<int64_t, 17> kEncodingSizes = {1, 1, 1, 2, 2, 4, 4, 8, 8,
                                                    2, 4, 8, 0, 0, 0, 0, 0};

Moments divided(Moments moments, double divisor) {
  return {moments.count, moments.sum / divisor, moments.sum_of_squares / (divisor * divisor),
          moments.min / divisor, moments.max / divisor};
}

float peak_of(const std::vector<Moments>& channels) {
  double peak = 0;
  for (const Moments& channel : channels) {
    if (channel.count > 0) peak = std::max({peak, -channel.min, channel.max});
  }
  return static_cast<float>(std::min<double>(peak, std::numeric_limits<float>::max()));
}

}  // namespace

std::string_view name_of(StoreKind kind) {
  return kKindNames.at(static_cast<size_t>(kind));
}

std::optional<StoreKind> store_kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kKindNames, name);
  if (found == kKindNames.end()) return std::nullopt;
  return static_cast<StoreKind>(found - kKindNames.begin());
}

std::string_view name_of(Encoding encoding) {
  return kEncodingNames.at(static_cast<size_t>(encoding));
}

std::optional<Encoding> encoding_named(std::string_view name) {
  const auto* found = std::ranges::find(kEncodingNames, name);
  if (found == kEncodingNames.end()) return std::nullopt;
  return static_cast<Encoding>(found - kEncodingNames.begin());
}

int64_t element_size(Encoding encoding) {
  return kEncodingSizes.at(static_cast<size_t>(encoding));
}

bool is_encoding(uint8_t number) {
  return number < kEncodingNames.size();
}

bool fits_bytes(Encoding encoding, std::span<const int64_t> shape, uint64_t size) {
  const int64_t width = element_size(encoding);  // It is 0 for an image file.
  const auto bytes = bytes_of_shape(std::max<int64_t>(width, 1), shape);
  return bytes && (width == 0 ? *bytes > 0 : static_cast<uint64_t>(*bytes) == size);
}

bool fits_kind(StoreKind kind, Encoding encoding, std::span<const int64_t> shape) {
  const bool is_file = element_size(encoding) == 0;
  if (kind == StoreKind::kImage)
    return shape.size() == 3 && shape[0] == 3 && (is_file || encoding == Encoding::kUint8);
  if (kind == StoreKind::kMask)
    return shape.size() == 2 && (encoding == Encoding::kPng || encoding == Encoding::kPng16);
  return !is_file && (kind == StoreKind::kArray || (shape.size() == 2 && shape[0] >= 1));
}

void Moments::merge(const Moments& other) {
  count += other.count;
  sum += other.sum;
  sum_of_squares += other.sum_of_squares;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
}

double Moments::mean() const {
  return count == 0 ? 0 : sum / static_cast<double>(count);
}

double Moments::deviation() const {
  if (count == 0) return 0;
  return std::sqrt(
      std::max(0.0, (sum_of_squares / static_cast<double>(count)) - (mean() * mean())));
}

void merge_moments(std::vector<Moments>& total, const std::vector<Moments>& more) {
  total.resize(std::max(total.size(), more.size()));
  for (size_t channel = 0; channel < more.size(); ++channel) total[channel].merge(more[channel]);
}

void measure(PackedItem& item, StoreKind kind) {
  const int64_t size = element_size(item.encoding);
  if (size == 0) return;
  Moments moments{.count = static_cast<int64_t>(item.bytes.size()) / size};
  std::array<double, 512> values{};
  for (int64_t done = 0; done < moments.count; done += std::ssize(values)) {
    const int64_t count = std::min(moments.count - done, std::ssize(values));
    convert_numbers(item.encoding, item.bytes.data() + (done * size), count, values.data());
    for (const double value : std::span(values).first(count)) {
      moments.sum += value;
      moments.sum_of_squares += value * value;
      moments.min = std::min(moments.min, value);
      moments.max = std::max(moments.max, value);
    }
  }
  item.moments = {divided(moments, full_scale(kind, item.encoding))};
  item.peak = peak_of(item.moments);
}

void measure_pixels(PackedItem& item, std::span<const uint8_t> rgb) {
  std::array<std::array<int64_t, 256>, 3> histograms{};
  for (size_t at = 0; at + 2 < rgb.size(); at += 3) {
    for (size_t channel = 0; channel < 3; ++channel) ++histograms[channel][rgb[at + channel]];
  }
  item.moments.clear();
  for (const auto& histogram : histograms) {
    Moments moments;
    for (int level = 0; level < 256; ++level) {
      const int64_t count = histogram[level];
      const double value = level;
      const double sum = value * static_cast<double>(count);
      if (count > 0) moments.merge({count, sum, sum * value, value, value});
    }
    item.moments.push_back(divided(moments, full_scale(StoreKind::kImage, item.encoding)));
  }
  item.peak = peak_of(item.moments);
}

void measure_samples(PackedItem& item, StoreKind kind, std::span<const uint16_t> samples,
                     int64_t channels) {
  item.moments.clear();
  for (int64_t channel = 0; channel < channels; ++channel) {
    Moments moments{.count = std::ssize(samples) / channels};
    for (size_t at = channel; at < samples.size(); at += channels) {
      const double value = samples[at];
      moments.sum += value;
      moments.sum_of_squares += value * value;
      moments.min = std::min(moments.min, value);
      moments.max = std::max(moments.max, value);
    }
    item.moments.push_back(divided(moments, full_scale(kind, item.encoding)));
  }
  if (kind == StoreKind::kImage) item.moments.resize(3, Moments(item.moments.front()));
  item.peak = peak_of(item.moments);
}

}  // namespace lockstep
