#include <ATen/ATen.h>

#include "loader/data_fixture.h"
#include "loader/files.h"
#include "media/image.h"
#include "media/resize.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

/// Red is the row and green the column, each times `step`; blue is `number`.
Image map_image(PixelSize size, int64_t step, int64_t number) {
  Image image{size.width, size.height};
  for (int64_t y = 0; y < size.height; ++y) {
    for (int64_t x = 0; x < size.width; ++x) {
      for (const int64_t value : {y * step, x * step, number}) image.pixels.push_back(value);
    }
  }
  return image;
}

class ImageData : public DataFixture {
 protected:
  /// Every other one is a PNG file, and the rest are raw.
  void write_maps(const std::string& store, const std::vector<PixelSize>& sizes, int64_t step = 1) {
    std::vector<PackedItem> items;
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      const Image image = map_image(sizes[i], step, i);
      PackedItem& item =
          items.emplace_back(numbers_item(fmt::format("{}.{}", i, store), Encoding::kUint8,
                                          {3, image.height, image.width}, image.pixels));
      measure_pixels(item, image.pixels);
      if (i % 2 == 1) continue;
      item.encoding = Encoding::kPng;
      item.bytes = encode_png(image);
    }
    write_store(folder_ / store, StoreKind::kImage, items);
  }
};

TEST_F(ImageData, ValuesAreExactFractionsOrNormalised) {
  write_maps("s", {{256, 2}, {256, 2}});
  const at::Tensor plain =
      tensor(open("a = { store = 's', shuffle = false }").training(0, 0, 2), "a");
  ASSERT_THAT(plain.sizes(), ElementsAre(2, 3, 256, 2));
  EXPECT_TRUE(plain[1][0].select(1, 0).equal((at::arange(256, at::kDouble) / 255).to(at::kFloat)));

  const DataTables normalised = tables(
      "a = { store = 's', shuffle = false, normalize = { mean = [0.1, 0.2, 0.3], std = [1, 2, 4] } "
      "}");
  const at::Tensor expected = (plain - at::tensor({0.1F, 0.2F, 0.3F}).view({3, 1, 1})) /
                              at::tensor({1.F, 2.F, 4.F}).view({3, 1, 1});
  const at::Tensor found = tensor(Dataset(normalised).training(0, 0, 2), "a");
  EXPECT_TRUE(found.allclose(expected, 0, 1e-6));
  write_file(folder_ / "a.png", encode_png(map_image({256, 2}, 1, 0)));
  EXPECT_TRUE(load_file(folder_ / "a.png", StoreKind::kImage, normalised.at("a"))
                  .tensor[0]
                  .equal(found[0]));
}

TEST_F(ImageData, PairsShareItemCropAndFlip) {
  write_maps("high", {{64, 83}, {50, 40}, {99, 64}});
  write_maps("low", {{16, 20}, {12, 10}, {25, 16}}, 4);
  const Dataset data = open(
      "high = { store = 'high', crop = [32, 24], flip = true }\n"
      "low = { store = 'low', paired_with = 'high', ratio = 0.25 }");
  const MicroBatch batch = data.training(1, 0, 200);
  const at::Tensor high = tensor(batch, "high");
  ASSERT_THAT(tensor(batch, "low").sizes(), ElementsAre(200, 3, 8, 6));
  // The least of each four by four is its top left corner before any flip.
  EXPECT_TRUE(tensor(batch, "low").equal(-at::max_pool2d(-high, 4)));
  const at::Tensor green = high.select(1, 1).select(1, 0);
  EXPECT_NEAR((green.select(1, 0) > green.select(1, 1)).sum().item<double>(), 100, 30);
  EXPECT_EQ(integers(high.select(1, 0).max() * 255).front(), 95);
}

TEST_F(ImageData, PairsStayAlignedThroughARandomResize) {
  write_maps("high", {{203, 250}, {180, 161}});
  write_maps("low", {{101, 125}, {90, 80}}, 2);
  const MicroBatch batch =
      open(
          "high = { store = 'high', resize.short_side = [50, 120], crop = 32 }\n"
          "low = { store = 'low', paired_with = 'high', ratio = '1/2' }")
          .training(1, 0, 50);
  // A low pixel holds its block's corner, which is half a pixel from the block's centre.
  // Halving a ramp exactly gives halves, which all round up.
  const at::Tensor error =
      (at::avg_pool2d(tensor(batch, "high"), 2) - tensor(batch, "low")).narrow(1, 0, 2) * 255 - 0.5;
  EXPECT_LT(error.mean({2, 3}).abs().max().item<float>(), 0.51);
}

TEST_F(ImageData, ValidationTakesTheMiddleAtTheLeastSize) {
  write_maps("s", {{100, 200}});
  const Dataset data = open(
      "a = { store = 's', validation = 's', resize.short_side = [50, 90], crop = 10, flip = true "
      "}");
  const at::Tensor sample = tensor(data.validation(0, 8), "a")[0];
  EXPECT_NEAR(sample[0].mean().item<float>() * 255, 49.5, 0.51);
  EXPECT_NEAR(sample[1].mean().item<float>() * 255, 99.5, 0.51);
  EXPECT_THAT(integers((sample[1][0][9] - sample[1][0][0]) * 255), ElementsAre(18));
}

TEST_F(ImageData, SizesMustAgreeAndSmallOnesFollowThePolicy) {
  write_maps("s", {{1, 1}, {8, 9}});
  EXPECT_INPUT_ERROR(open("a.store = 's'"), "0.s gives 1x1 and 1.s gives 8x9");
  EXPECT_INPUT_ERROR(open("a = { store = 's', resize.short_side = [4, 8] }"), "needs a `crop`");
  EXPECT_INPUT_ERROR(open("a = { store = 's', resize = 4, crop = 8 }"), "must fit in the resized");
  EXPECT_INPUT_ERROR(open("a = { store = 's', resize = [1, 2, 3] }"), "[height, width]");
  EXPECT_INPUT_ERROR(open("a = { store = 's', crop = 2e9, short_items = 'pad' }"), "two billion");
  EXPECT_EQ(open("a = { store = 's', crop = 4 }").training_items(), 1);
  EXPECT_THAT(tensor(open("a = { store = 's', resize = [5, 6] }").training(0, 0, 2), "a").sizes(),
              ElementsAre(2, 3, 5, 6));
  const Dataset padded =
      open("a = { store = 's', crop = 2, shuffle = false, short_items = 'pad', pad_value = 7 }");
  EXPECT_THAT(integers(tensor(padded.training(0, 0, 1), "a")[0][2]), ElementsAre(0, 7, 7, 7));
}

}  // namespace
}  // namespace lockstep::testing
