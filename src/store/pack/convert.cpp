#include "store/pack/convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "media/audio.h"
#include "media/image.h"
#include "media/raster_window.h"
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
  if (audio.source_channels > audio.channels) tallies.emplace_back("downmixed");
  if (audio.source_channels < audio.channels) tallies.emplace_back("mono, copied to each channel");
  if (options.sample_rate > 0)
    audio = resample(std::move(audio), options.sample_rate, options.limits);
  PackedItem item{.encoding = Encoding::kInt16,
                  .shape = {audio.channels, audio.frames()},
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
  if (format == Format::kPng || format == Format::kTiff) return Encoding::kPng;
  return format == Format::kWebp ? Encoding::kWebp : Encoding::kBmp;
}

// The size that `--short-side` gives a picture, if it shrinks it.
std::optional<PixelSize> shrunk_size(PixelSize size, const PackOptions& options) {
  if (options.short_side == 0 || std::min(size.height, size.width) <= options.short_side) return {};
  return with_short_side(size, options.short_side);
}

// Scans are often grey, and then need only one channel.
std::string smallest_png(const Image& image) {
  Raster grey{image.width, image.height};
  for (size_t at = 0; at < image.pixels.size(); at += 3) {
    const uint8_t* pixel = &image.pixels[at];
    if (pixel[0] != pixel[1] || pixel[0] != pixel[2]) return encode_png(image);
    grey.samples.push_back(pixel[0]);
  }
  return encode_raster_png(grey);
}

// A TIFF file is stored as PNG, so that readers need not know its many forms.
Converted convert_image(std::string bytes, Format format, const PackOptions& options) {
  PackedItem item{.encoding = encoding_of_picture(format), .bytes = std::move(bytes)};
  Image image = decode_image(item.bytes, options.limits);
  std::vector<std::string> tallies;
  const PixelSize from{image.height, image.width};
  if (const std::optional<PixelSize> to = shrunk_size(from, options)) {
    image = {to->width, to->height,
             resize_rgb(image.pixels.data(), from, *to, ResizeFilter::kBicubic)};
    const bool is_photograph = item.encoding == Encoding::kJpeg;
    item.encoding = is_photograph ? Encoding::kJpeg : Encoding::kPng;
    item.bytes =
        is_photograph ? encode_jpeg(image, static_cast<int>(options.quality)) : encode_png(image);
    tallies.emplace_back("resized");
  } else if (format == Format::kTiff) {
    item.bytes = smallest_png(image);
  }
  item.shape = {3, image.height, image.width};
  measure_pixels(item, image.pixels);
  return {.result = std::move(item), .tallies = std::move(tallies)};
}

Converted convert_deep_image(std::string bytes, Format format, const PackOptions& options) {
  Raster picture = decode_deep_image(bytes, options.limits);
  std::vector<std::string> tallies;
  const std::optional<PixelSize> to = shrunk_size({picture.height, picture.width}, options);
  if (to) {
    picture = resize_deep(picture, *to, ResizeFilter::kBicubic);
    tallies.emplace_back("resized");
  }
  PackedItem item{
      .encoding = Encoding::kPng16,
      .shape = {3, picture.height, picture.width},
      .bytes = to || format != Format::kPng ? encode_raster_png(picture) : std::move(bytes)};
  measure_samples(item, StoreKind::kImage, picture.samples, picture.channels);
  return {.result = std::move(item), .tallies = std::move(tallies)};
}

// Every mask is stored as an upright grey PNG file, whose levels any reader takes for the classes.
Converted convert_mask(std::string_view bytes, const PackOptions& options) {
  Raster mask = decode_mask(bytes, options.limits);
  std::vector<std::string> tallies;
  if (const std::optional<PixelSize> to = shrunk_size({mask.height, mask.width}, options)) {
    mask = resize_mask(mask, *to);
    tallies.emplace_back("resized");
  }
  std::vector<uint8_t> occurs(size_t{1} << mask.bits);
  for (const uint16_t number : mask.samples) occurs[number] = 1;
  for (size_t number = 0; number < occurs.size(); ++number) {
    if (occurs[number] != 0) tallies.push_back(fmt::format("{}{}", kClassTally, number));
  }
  PackedItem item{.encoding = mask.bits == 16 ? Encoding::kPng16 : Encoding::kPng,
                  .shape = {mask.height, mask.width},
                  .bytes = encode_raster_png(mask)};
  measure_samples(item, StoreKind::kMask, mask.samples, 1);
  return {.result = std::move(item), .tallies = std::move(tallies)};
}

}  // namespace

Converted convert_encoded(std::string bytes, const PackOptions& options) {
  if (options.kind == StoreKind::kMask) return convert_mask(bytes, options);
  if (options.kind == StoreKind::kImage) {
    const ImageInfo info = probe_image(bytes);
    const auto convert = info.bits > 8 ? convert_deep_image : convert_image;
    return convert(std::move(bytes), info.format, options);
  }
  // The encoded bytes are freed before the samples are resampled.
  Audio audio = decode_audio(std::exchange(bytes, {}), options.limits, options.channels);
  return convert_audio(std::move(audio), options);
}

Converted convert_media_file(const fs::path& file, const PackOptions& options) {
  if (options.kind == StoreKind::kAudio) {
    return convert_audio(decode_for_packing(file, options), options);
  }
  return convert_encoded(read_media(InputFile(file), options.limits), options);
}

Audio decode_for_packing(const fs::path& file, const PackOptions& options) {
  return decode_audio(InputFile(file), options.limits, options.channels);
}

Converted convert_segment(const Audio& whole, double offset, std::optional<double> duration,
                          const PackOptions& options) {
  return convert_audio(audio_segment(whole, offset, duration), options);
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
