#include "store/order.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <set>

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

std::vector<int64_t> items_from(int64_t seed, std::string_view table, int64_t first, int64_t count,
                                int64_t items) {
  std::vector<int64_t> found;
  for (int64_t i = 0; i < count; ++i) found.push_back(item_at(seed, table, first + i, items));
  return found;
}

std::vector<int64_t> numbers_of(const Crop& crop) {
  return {crop.size.height,   crop.size.width,   crop.window.top,  crop.window.left,
          crop.window.height, crop.window.width, crop.flip ? 1 : 0};
}

// Runs that are under way depend on these numbers: see kRandomVersion before changing one.
TEST(Order, TestVectors) {
  EXPECT_THAT(items_from(1, "speech", 0, 10, 5), ElementsAre(2, 1, 0, 4, 3, 4, 0, 3, 1, 2));
  EXPECT_THAT(items_from(7, "image", 5'000'000'000, 3, 1'281'167),
              ElementsAre(1092377, 207214, 211683));
  EXPECT_THAT(numbers_of(random_crop({.crop = PixelSize{1, 15872}, .align = 256}, {1, 212'893},
                                     sample_key(1, "speech", 3))),
              ElementsAre(1, 212893, 0, 169216, 1, 15872, 0));
  EXPECT_THAT(
      numbers_of(random_crop({.short_side = {286, 512}, .crop = PixelSize{256, 256}, .flip = true},
                             {480, 640}, sample_key(1, "content", 12))),
      ElementsAre(373, 497, 13, 86, 256, 256, 1));
}

TEST(Order, EachEpochIsAFreshShuffleOfEveryItem) {
  EXPECT_TRUE(rc::check([](int64_t seed) {
    const auto items = *rc::gen::inRange<int64_t>(20, 300);
    const auto epoch = *rc::gen::inRange<int64_t>(0, 1'000'000);
    const auto order = items_from(seed, "a", epoch * items, items, items);
    RC_ASSERT(std::ssize(std::set(order.begin(), order.end())) == items);
    RC_ASSERT(std::ranges::min(order) == 0 && std::ranges::max(order) == items - 1);
    RC_ASSERT(order != items_from(seed, "a", (epoch + 1) * items, items, items));
    RC_ASSERT(order != items_from(seed, "b", epoch * items, items, items));
    RC_ASSERT(order != items_from(seed ^ 1, "a", epoch * items, items, items));
  }));
}

TEST(Order, StemsLoseOnlyAnExtension) {
  EXPECT_EQ(stem_of("a.b/c.d.wav"), "a.b/c.d");
  EXPECT_EQ(stem_of("a.b/c"), "a.b/c");
  EXPECT_EQ(stem_of("a/.c"), "a/.c");
  EXPECT_EQ(stem_of("000012"), "000012");
}

TEST(Order, CropsReachEveryAlignedStartAndNoOther) {
  const CropRule rule{.crop = PixelSize{1, 8}, .align = 4};
  std::map<int64_t, int> starts;
  for (int64_t position = 0; position < 4000; ++position) {
    const Crop crop = random_crop(rule, {1, 23}, sample_key(0, "a", position));
    ++starts[crop.window.left];
    ASSERT_FALSE(crop.flip);
  }
  const auto a_quarter = ::testing::AllOf(::testing::Gt(880), ::testing::Lt(1120));
  EXPECT_THAT(starts, ElementsAre(Pair(0, a_quarter), Pair(4, a_quarter), Pair(8, a_quarter),
                                  Pair(12, a_quarter)));
}

TEST(Order, WindowsStayInsideTheResizedItem) {
  EXPECT_TRUE(rc::check([](int64_t seed) {
    const auto length = rc::gen::inRange<int64_t>(1, 400);
    const int64_t least = *length;
    const CropRule rule{.short_side = {least, least + *length},
                        .crop = PixelSize{*length, *length}};
    const Crop crop = random_crop(rule, {*length, *length}, Key(seed));
    const int64_t side = std::min(crop.size.height, crop.size.width);
    RC_ASSERT(side >= rule.short_side[0] && side <= rule.short_side[1]);
    RC_ASSERT(crop.window.height == std::min(rule.crop->height, crop.size.height));
    RC_ASSERT(crop.window.top >= 0 && crop.window.top + crop.window.height <= crop.size.height);
    RC_ASSERT(crop.window.left >= 0 && crop.window.left + crop.window.width <= crop.size.width);
  }));
}

}  // namespace
}  // namespace lockstep
