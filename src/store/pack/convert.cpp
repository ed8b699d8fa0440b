#include "store/pack/convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "media/audio.h"
#include "media/image.h"
#include "media/resize.h"

namespace lockstep {
namespace {

// Returns the samples as 16-bit integers, or "" if that would change any.
std::string exactly_as_int16(const std::vector<float>& samples) {
  std::string bytes(samples.size() * sizeof(int16_t), '\0');
  for (size_t i = 0; i < samples.size(); ++i) {
    const float scaled = samples[i] * 32768;
    const auto level = static_cast<int16_t>(static_cast<int32_t>(scaled));
    if (static_cast<float>(level) != scaled) return "";
    std::memcpy(&bytes[i * sizeof(level)], &level, sizeof(level));
  }
  return bytes;
}

Converted convert_audio(Audio audio, const PackOptions& options) {
  std::vector<std::string> tallies = {fmt::format("source rate {} Hz", audio.sample_rate)};
  if (audio.source_channels > 1) tallies.emplace_back("downmixed");
  if (options.sample_rate > 0)
    audio = resample(std::move(audio), options.sample_rate, options.limits);
  PackedItem item{.encoding = Encoding::kInt16,
                  .shape = {1, std::ssize(audio.samples)},
                  .bytes = exactly_as_int16(audio.samples)};
  if (item.bytes.empty()) {
    item.encoding = Encoding::kFloat32;
    item.bytes.assign(reinterpret_cast<const char*>(audio.samples.data()),
                      audio.samples.size() * sizeof(float));
  }
  measure(item, StoreKind::kAudio);
  if (item.peak == 0) tallies.emplace_back("silent");
  if (item.peak > 1) tallies.emplace_back("beyond full scale");
  return {std::move(item), audio.sample_rate, std::move(tallies)};
}

Encoding encoding_of_picture(Format format) {
  if (format == Format::kJpeg) return Encoding::kJpeg;
  if (format == Format::kPng) return Encoding::kPng;
  return format == Format::kWebp ? Encoding::kWebp : Encoding::kBmp;
}

Converted convert_image(std::string bytes, const PackOptions& options) {
  PackedItem item{.bytes = std::move(bytes)};
  Image image = decode_image(item.bytes, options.limits);
  item.encoding = encoding_of_picture(sniff_format(item.bytes));
  std::vector<std::string> tallies;
  if (options.short_side > 0 && std::min(image.width, image.height) > options.short_side) {
    const PixelSize from{image.height, image.width};
    const PixelSize to = with_short_side(from, options.short_side);
    image = {to.width, to.height,
             resize_rgb(image.pixels.data(), from, to, ResizeFilter::kBicubic)};
    const bool is_photograph = item.encoding == Encoding::kJpeg;
    item.encoding = is_photograph ? Encoding::kJpeg : Encoding::kPng;
    item.bytes =
        is_photograph ? encode_jpeg(image, static_cast<int>(options.quality)) : encode_png(image);
    tallies.emplace_back("resized");
  }
  item.shape = {3, image.height, image.width};
  measure_pixels(item, image.pixels);
  return {.result = std::move(item), .tallies = std::move(tallies)};
}

}  // namespace

Converted convert_encoded(std::string bytes, const PackOptions& options) {
  if (options.kind == StoreKind::kImage) return convert_image(std::move(bytes), options);
  // The encoded bytes are freed before the samples are resampled.
  Audio audio = decode_audio(std::exchange(bytes, {}), options.limits);
  return convert_audio(std::move(audio), options);
}

Converted convert_array(Array array) {
  if (array.bytes.empty()) return {Reject{.reason = "empty: its array has no elements"}};
  PackedItem item{.encoding = *encoding_named(element_name(array.type)),
                  .shape = std::move(array.shape),
                  .bytes = std::move(array.bytes)};
  measure(item, StoreKind::kArray);
  if (std::isfinite(item.moments[0].sum)) return {std::move(item)};
  const std::vector<double> values = Array{array.type, {}, item.bytes}.values();
  const auto wrong = std::ranges::find_if(values, [](double v) { return !std::isfinite(v); });
  if (wrong == values.end()) return {std::move(item)};
  return {Reject{.reason =
                     fmt::format("not finite: element {} is {}", wrong - values.begin(), *wrong)}};
}

}  // namespace lockstep
