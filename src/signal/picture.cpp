#include "signal/picture.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <span>

#include "core/error.h"
#include "core/tensor/value.h"

namespace lockstep {
namespace {

using Colour = std::array<uint8_t, 3>;

constexpr int64_t kTileGap = 2;
constexpr uint8_t kTileGapGrey = 128;
constexpr int64_t kIgnoredGrey = 96;
constexpr int64_t kShades = 256;

int64_t groups_of(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

at::Tensor floats_on_host(const at::Tensor& tensor) {
  return tensor.detach().to(at::kCPU, at::kFloat);
}

/// Converts Oklab (Ottosson, 2020), given in polar form, to linear sRGB.
std::array<double, 3> oklch_to_linear(double lightness, double chroma, double hue) {
  const double a = chroma * std::cos(hue);
  const double b = chroma * std::sin(hue);
  const double l = std::pow(lightness + (0.3963377774 * a) + (0.2158037573 * b), 3);
  const double m = std::pow(lightness - (0.1055613458 * a) - (0.0638541728 * b), 3);
  const double s = std::pow(lightness - (0.0894841775 * a) - (1.2914855480 * b), 3);
  return {(4.0767416621 * l) - (3.3077115913 * m) + (0.2309699292 * s),
          (-1.2684380046 * l) + (2.6097574011 * m) - (0.3413193965 * s),
          (-0.0041960863 * l) - (0.7034186147 * m) + (1.7076147010 * s)};
}

/// Lightness rises evenly with `level`, from 0 to 1, while the hue turns from blue through red to
/// yellow: equal steps look equal, in print and to the colour-blind too.
Colour shade_of(double level) {
  const double lightness = 0.12 + (0.86 * level);
  const double hue = (265 + (200 * level)) * std::numbers::pi / 180;
  double chroma = 0.05 + (0.12 * std::sin(std::numbers::pi * level));
  const auto on_screen = [](double channel) { return channel >= 0 && channel <= 1; };
  while (!std::ranges::all_of(oklch_to_linear(lightness, chroma, hue), on_screen)) chroma *= 0.99;

  Colour colour{};
  std::ranges::transform(oklch_to_linear(lightness, chroma, hue), colour.begin(), [](double c) {
    const double coded = c <= 0.0031308 ? 12.92 * c : (1.055 * std::pow(c, 1 / 2.4)) - 0.055;
    return static_cast<uint8_t>(std::lround(255 * coded));
  });
  return colour;
}

/// Returns uint8 [kShades + 1, 3]: the shades, then the colour of a non-finite value.
at::Tensor shade_table() {
  std::vector<uint8_t> table;
  for (int64_t i = 0; i < kShades; ++i) {
    for (const uint8_t channel : shade_of(static_cast<double>(i) / (kShades - 1))) {
      table.push_back(channel);
    }
  }
  table.insert(table.end(), {0, 255, 0});
  return at::tensor(table).view({-1, 3});
}

/// Arranges tiles, which are uint8 [B, H, W, 3], in a grid.
Image lay_out_tiles(const at::Tensor& tiles, int64_t columns) {
  const int64_t count = tiles.size(0);
  const int64_t down = tiles.size(1) + kTileGap;
  const int64_t across = tiles.size(2) + kTileGap;
  Image image{.width = (columns * across) - kTileGap,
              .height = (groups_of(count, columns) * down) - kTileGap};
  image.pixels.assign(image.height * image.width * 3, kTileGapGrey);
  const at::Tensor canvas =
      at::from_blob(image.pixels.data(), {image.height, image.width, 3}, at::kByte);
  for (int64_t i = 0; i < count; ++i) {
    canvas.narrow(0, i / columns * down, tiles.size(1))
        .narrow(1, i % columns * across, tiles.size(2))
        .copy_(tiles[i]);
  }
  return image;
}

/// Draws `levels`, which are float32 [B, bands, frames], as spectrograms.
Image draw_levels(const at::Tensor& levels, double low, double high) {
  constexpr int64_t kLeastHeight = 128;
  constexpr int64_t kLeastWidth = 256;
  constexpr int64_t kMostWidth = 4096;

  const double scale = high > low ? (kShades - 1) / (high - low) : 0;
  at::Tensor shades = (levels * scale - low * scale).round_().clamp_(0, kShades - 1);
  shades.masked_fill_(~levels.isfinite(), kShades);
  const int64_t run = groups_of(shades.size(2), kMostWidth);
  shades = at::max_pool1d(shades, run, run, 0, 1, /*ceil_mode=*/true).flip(1).to(at::kLong);
  shades = shades.repeat_interleave(groups_of(kLeastHeight, shades.size(1)), 1)
               .repeat_interleave(groups_of(kLeastWidth, shades.size(2)), 2);
  return lay_out_tiles(shade_table().index({shades}), 1);
}

}  // namespace

Image picture_of(const at::Tensor& chw, double low, double high) {
  if (chw.dim() != 3 || (chw.size(0) != 1 && chw.size(0) != 3) || chw.numel() == 0) {
    fail_input("a picture must have the shape [1 or 3, H, W], but has {}",
               format_shape(chw.sizes()));
  }
  return picture_grid(chw.unsqueeze(0), low, high, 1);
}

Image picture_grid(const at::Tensor& bchw, double low, double high, int64_t columns) {
  if (bchw.dim() != 4 || (bchw.size(1) != 1 && bchw.size(1) != 3) || bchw.numel() == 0) {
    fail_input("pictures must have the shape [B, 1 or 3, H, W], but have {}",
               format_shape(bchw.sizes()));
  }
  if (!(low < high)) fail_input("white ({}) must be above black ({})", high, low);

  // Converting one channel at a time never holds a huge picture twice as floats.
  const int64_t count = bchw.size(0);
  const at::Tensor tiles = at::empty({count, bchw.size(2), bchw.size(3), 3}, at::kByte);
  const at::Tensor broken = bchw.isnan().any(1).cpu();
  constexpr Colour kMagenta{255, 0, 255};
  for (int64_t channel = 0; channel < 3; ++channel) {
    at::Tensor plane = floats_on_host(bchw.select(1, channel % bchw.size(1))).sub(low);
    plane.mul_(255 / (high - low)).round_().clamp_(0, 255).masked_fill_(broken, kMagenta[channel]);
    tiles.select(3, channel).copy_(plane);
  }
  if (columns <= 0) columns = static_cast<int64_t>(std::ceil(std::sqrt(count)));
  return lay_out_tiles(tiles, std::min(columns, count));
}

Image spectrogram_picture(const at::Tensor& b_bands_frames) {
  if (b_bands_frames.dim() != 3 || b_bands_frames.numel() == 0) {
    fail_input("spectrograms must have the shape [B, bands, frames], but have {}",
               format_shape(b_bands_frames.sizes()));
  }
  const at::Tensor levels = floats_on_host(b_bands_frames);
  const at::Tensor finite = levels.masked_select(levels.isfinite());
  if (finite.numel() == 0) return draw_levels(levels, 0, 0);
  return draw_levels(levels, finite.min().item<double>(), finite.max().item<double>());
}

Image waveform_spectrogram(const at::Tensor& audio) {
  constexpr int64_t kSize = 512;
  constexpr int64_t kHop = 128;
  constexpr double kFloorDecibels = -100;

  constexpr int64_t kMostChannels = 64;  // More would be a spectrogram, or time on the wrong axis.
  const bool has_channels =
      audio.dim() == 3 && audio.size(1) >= 1 && audio.size(1) <= kMostChannels;
  if ((audio.dim() != 2 && !has_channels) || audio.size(0) == 0) {
    fail_input("audio must have the shape [B, C, T] or [B, T], but has {}",
               format_shape(audio.sizes()));
  }
  // Zeros, unlike a reflection, can pad a signal of any length.
  const at::Tensor padded =
      at::constant_pad_nd(floats_on_host(audio).flatten(0, -2), {kSize / 2, kSize / 2});
  const at::Tensor window = at::hann_window(kSize, padded.options());
  const at::Tensor amplitude =
      at::fft_rfft(padded.unfold(1, kSize, kHop) * (window * 2 / window.sum())).abs();
  const at::Tensor decibels = amplitude.log10_().mul_(20).clamp_min_(kFloorDecibels);
  return draw_levels(decibels.mT(), kFloorDecibels, 0);
}

at::Tensor mask_colours(const at::Tensor& bhw) {
  if (bhw.dim() != 3) {
    fail_input("masks must have the shape [B, H, W], but have {}", format_shape(bhw.sizes()));
  }
  const at::Tensor classes = bhw.detach().to(at::kCPU, at::kLong).contiguous();
  const at::Tensor colours = at::empty({bhw.size(0), bhw.size(1), bhw.size(2), 3}, at::kFloat);
  auto* out = colours.mutable_data_ptr<float>();
  // A class's bits are dealt to the three channels in turn, from their highest bits down.
  for (const int64_t number : std::span(classes.const_data_ptr<int64_t>(), classes.numel())) {
    for (int channel = 0; channel < 3; ++channel) {
      int64_t level = 0;
      for (int bit = 0; bit < 8; ++bit)
        level = (2 * level) + ((number >> ((3 * bit) + channel)) & 1);
      *out++ = static_cast<float>(number < 0 ? kIgnoredGrey : level) / 255;
    }
  }
  return colours.permute({0, 3, 1, 2});
}

}  // namespace lockstep
