#include "signal/picture.h"

#include <ATen/ATen.h>
#include <rapidcheck.h>

#include <array>
#include <cmath>
#include <numbers>

#include "support/files.h"

namespace lockstep {
namespace {

using Rgb = std::array<int, 3>;

Rgb colour_at(const Image& image, int64_t row, int64_t column) {
  const size_t first = ((row * image.width) + column) * 3;
  return {image.pixels.at(first), image.pixels.at(first + 1), image.pixels.at(first + 2)};
}

/// CIE L*, which is not the colour space that the shades are made in.
double lightness_of(const Rgb& colour) {
  const auto linear = [](int coded) {
    const double c = coded / 255.0;
    return c <= 0.04045 ? c / 12.92 : std::pow((c + 0.055) / 1.055, 2.4);
  };
  const double y =
      (0.2126 * linear(colour[0])) + (0.7152 * linear(colour[1])) + (0.0722 * linear(colour[2]));
  return y > 0.008856 ? (116 * std::cbrt(y)) - 16 : 903.3 * y;
}

TEST(Picture, RoundsClampsAndMarksNan) {
  const at::Tensor row = at::tensor({-3.0, -1.0, 0.002, 0.999, HUGE_VAL, std::nan("")});
  const Image image = picture_of(row.view({1, 1, 6}), -1, 1);
  const std::vector<Rgb> expected{{0, 0, 0},       {0, 0, 0},       {128, 128, 128},
                                  {255, 255, 255}, {255, 255, 255}, {255, 0, 255}};
  for (int64_t i = 0; i < 6; ++i) EXPECT_EQ(colour_at(image, 0, i), expected[i]) << i;
}

TEST(Picture, GivesBackTheBytesThatATensorCameFrom) {
  EXPECT_TRUE(rc::check([] {
    const auto height = *rc::gen::inRange<int64_t>(1, 9);
    const auto width = *rc::gen::inRange<int64_t>(1, 9);
    auto bytes = *rc::gen::container<std::vector<uint8_t>>(height * width * 3,
                                                           rc::gen::arbitrary<uint8_t>());
    const at::Tensor chw = at::tensor(bytes).view({height, width, 3}).permute({2, 0, 1}) / 255;
    const at::Tensor before = chw.clone();
    const Image image = picture_of(chw);
    RC_ASSERT(image.height == height && image.width == width && image.pixels == bytes);
    RC_ASSERT(chw.equal(before));
  }));
}

TEST(Picture, GridFillsRowsInOrder) {
  const at::Tensor five = at::arange(1, 6).view({5, 1, 1, 1}).expand({5, 1, 4, 6});
  const Image grid = picture_grid(five, 0, 255);
  EXPECT_EQ(grid.width, (3 * 6) + (2 * 2));
  EXPECT_EQ(grid.height, (2 * 4) + 2);
  EXPECT_EQ(colour_at(grid, 3, 16)[0], 3);
  EXPECT_EQ(colour_at(grid, 6, 8)[0], 5);
  EXPECT_EQ(colour_at(grid, 6, 16), colour_at(grid, 0, 6));  // The empty place is like a gap.
  EXPECT_EQ(picture_grid(five, 0, 255, 99).width, (5 * 6) + (4 * 2));
}

TEST(Picture, ShadesGrowEvenlyLighter) {
  const Image ramp = spectrogram_picture(at::arange(256).view({1, 1, 256}));
  ASSERT_EQ(ramp.width, 256);
  for (int64_t i = 32; i < 256; i += 16) {
    const double rise =
        lightness_of(colour_at(ramp, 0, i)) - lightness_of(colour_at(ramp, 0, i - 16));
    EXPECT_NEAR(rise, 6.2, 1.8) << i;
  }
}

TEST(Picture, SpectrogramHasLowBandsAtTheBottomAndShowsNonFiniteValues) {
  const at::Tensor levels = at::zeros({2, 2, 2});
  levels[0][0] = 1;
  levels[1][1][0] = -HUGE_VAL;
  levels[1][1][1] = std::nan("");
  const Image image = spectrogram_picture(levels);
  ASSERT_EQ(image.height, (2 * 128) + 2);
  EXPECT_LT(lightness_of(colour_at(image, 0, 0)), 5);
  EXPECT_GT(lightness_of(colour_at(image, 127, 0)), 95);
  EXPECT_EQ(colour_at(image, 130, 0), (Rgb{0, 255, 0}));
  EXPECT_EQ(colour_at(image, 130, 255), (Rgb{0, 255, 0}));
  EXPECT_EQ(colour_at(spectrogram_picture(levels * std::nan("")), 0, 0), (Rgb{0, 255, 0}));
}

TEST(Picture, LongSpectrogramKeepsItsLastPeak) {
  const at::Tensor levels = at::zeros({1, 1, 10'000});
  levels[0][0][-1] = 1;
  const Image image = spectrogram_picture(levels);
  EXPECT_LE(image.width, 4096);
  EXPECT_GT(lightness_of(colour_at(image, 0, image.width - 1)), 95);
}

TEST(Picture, FullScaleToneIsTheLightestShadeInItsOwnRow) {
  const at::Tensor tone = at::sin(at::arange(4096, at::kDouble) * (2 * std::numbers::pi / 16));
  const Image image = waveform_spectrogram(tone.view({1, 1, -1}));
  ASSERT_EQ(image.height, 257);
  EXPECT_GT(lightness_of(colour_at(image, 256 - 32, image.width / 2)), 95);
  EXPECT_LT(lightness_of(colour_at(image, 32, image.width / 2)), 5);
  for (const int64_t length : {0, 1, 255}) {
    EXPECT_LT(lightness_of(colour_at(waveform_spectrogram(at::zeros({1, 1, length})), 0, 0)), 5);
  }
}

TEST(Picture, ChannelsAreDrawnOneBelowAnother) {
  const at::Tensor audio = at::sin(at::arange(2048, at::kFloat).square()).view({1, 2, -1});
  EXPECT_EQ(waveform_spectrogram(audio).pixels, waveform_spectrogram(audio[0]).pixels);
}

TEST(Picture, MasksHaveTheColoursOfPascalVoc) {
  const at::Tensor colours = mask_colours(at::tensor({0, 1, 15, 255, -100}).view({1, 1, -1}));
  const Image image = picture_grid(colours);
  EXPECT_THAT(image.pixels,
              ::testing::ElementsAre(0, 0, 0, 128, 0, 0, 192, 128, 128, 224, 224, 192, 96, 96, 96));
}

TEST(Picture, RefusesWhatCannotBeDrawn) {
  EXPECT_INPUT_ERROR(picture_of(at::zeros({2, 4, 4})), "[1 or 3, H, W], but has [2, 4, 4]");
  EXPECT_INPUT_ERROR(picture_grid(at::zeros({0, 3, 4, 4})), "but have [0, 3, 4, 4]");
  EXPECT_INPUT_ERROR(picture_grid(at::zeros({1, 3, 4, 4}), 1, 1), "must be above black");
  EXPECT_INPUT_ERROR(spectrogram_picture(at::zeros({4, 4})), "[B, bands, frames]");
  EXPECT_INPUT_ERROR(waveform_spectrogram(at::zeros({1, 80, 9})), "but has [1, 80, 9]");
}

}  // namespace
}  // namespace lockstep
