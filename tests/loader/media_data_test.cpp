#include <ATen/ATen.h>

#include "loader/data_fixture.h"
#include "loader/files.h"
#include "loader/sample_reader.h"
#include "media/raster.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

class MediaData : public DataFixture {
 protected:
  /// Random numbers, [channels, height, width], as one item named "a" and as the file `store`.png.
  at::Tensor write_raster(const std::string& store, StoreKind kind, Encoding encoding,
                          int64_t channels, PixelSize size) {
    at::manual_seed(0);
    const at::Tensor numbers = at::randint(65536, {size.height, size.width, channels}, at::kLong);
    const int64_t* data = numbers.const_data_ptr<int64_t>();
    const Raster raster{size.width, size.height, channels, 16, {data, data + numbers.numel()}};
    PackedItem item{.name = "a",
                    .encoding = encoding,
                    .shape = {size.height, size.width},
                    .bytes = encode_raster_png(raster)};
    if (kind == StoreKind::kImage) item.shape.insert(item.shape.begin(), 3);
    measure_samples(item, kind, raster.samples, channels);
    write_file(folder_ / (store + ".png"), item.bytes);
    write_store(folder_ / store, kind, {item});
    return numbers.permute({2, 0, 1});
  }

  at::Tensor read_pick(const std::string& store, const Pick& pick) const {
    const SampleReader reader(std::make_shared<Store>(folder_ / store), {},
                              std::array<int64_t, 1>{0}, {});
    return reader.read({&pick, 1}, {pick.crop.window.height, pick.crop.window.width}, false, false);
  }
};

// A box of 21x32 from (3, 5) shrinks along one axis and grows along the other.
const Pick kBoxPick{0, {21, 32}, {{9, 64}, {2, 7, 6, 50}, true}, {3, 5}};

at::Tensor box_of(const at::Tensor& chw) {
  return chw.narrow(1, 3, 21).narrow(2, 5, 32).unsqueeze(0).to(at::kDouble);
}

at::Tensor window_of(const at::Tensor& resized) {
  return resized.narrow(2, 2, 6).narrow(3, 7, 50).flip(3);
}

TEST_F(MediaData, MasksAreResizedAsByNearestExact) {
  const at::Tensor classes = write_raster("m", StoreKind::kMask, Encoding::kPng16, 1, {30, 41});
  const at::Tensor expected = window_of(at::_upsample_nearest_exact2d(box_of(classes), {9, 64}));
  EXPECT_TRUE(read_pick("m", kBoxPick).equal(expected[0].to(at::kLong)));
}

TEST_F(MediaData, MasksArePaddedWithTheIgnoredLabel) {
  const at::Tensor classes = write_raster("m", StoreKind::kMask, Encoding::kPng16, 1, {2, 3});
  for (const auto& [option, padding] : {std::pair{"", -100}, std::pair{", pad_value = 0", 0}}) {
    const DataTables data =
        tables(fmt::format("m = {{ store = 'm', crop = 4, short_items = 'pad'{} }}", option));
    const at::Tensor expected = at::constant_pad_nd(classes, {0, 1, 0, 2}, padding);
    EXPECT_TRUE(tensor(Dataset(data).training(0, 0, 1), "m").equal(expected));
    const PictureCrop crop(data, "m", 0);
    EXPECT_TRUE(load_file(folder_ / "m.png", StoreKind::kMask, data.at("m"), {}, crop)
                    .tensor.equal(expected));
    EXPECT_TRUE(load_item(Store(folder_ / "m"), 0, data.at("m"), {}, crop).tensor.equal(expected));
  }
  EXPECT_INPUT_ERROR(open("m = { store = 'm', pad_value = 0.5 }"), "must be a label");
  const at::Tensor halved = tensor(open("m = { store = 'm', scale = 0.5 }").training(0, 0, 1), "m");
  EXPECT_TRUE(halved.equal(classes * 0.5));
}

TEST_F(MediaData, SixteenBitPicturesKeepTheirLevels) {
  for (const int64_t channels : {1, 3}) {
    const std::string store = fmt::format("s{}", channels);
    const at::Tensor levels =
        write_raster(store, StoreKind::kImage, Encoding::kPng16, channels, {30, 41})
            .expand({3, -1, -1});
    const at::Tensor whole = read_pick(store, {0, {30, 41}, {{30, 41}, {0, 0, 30, 41}}});
    EXPECT_TRUE(whole[0].equal(levels.to(at::kFloat) / 65535));
    EXPECT_TRUE(load_file(folder_ / (store + ".png"), StoreKind::kImage).tensor.equal(whole));
    EXPECT_TRUE(load_item(Store(folder_ / store), 0).tensor.equal(whole));
    const at::Tensor resized = at::_upsample_bilinear2d_aa(box_of(levels), {9, 64}, false);
    EXPECT_LT((read_pick(store, kBoxPick) * 65535 - window_of(resized)).abs().max().item<double>(),
              4);
  }
}

TEST_F(MediaData, SixteenBitFilesOfFormatOneAreStillReadAtEight) {
  const at::Tensor levels = write_raster("s", StoreKind::kImage, Encoding::kPng, 3, {5, 7});
  const at::Tensor expected = (levels / 257.0).round().unsqueeze(0) / 255;
  EXPECT_TRUE(tensor(open("a = { store = 's' }").training(0, 0, 1), "a").equal(expected));
  EXPECT_TRUE(load_item(Store(folder_ / "s"), 0).tensor.equal(expected));
}

TEST_F(MediaData, ChannelsShareTheirCropPeakAndPadding) {
  const auto stereo = [](const std::string& name, const std::vector<float>& samples) {
    return numbers_item(name, Encoding::kFloat32, {2, std::ssize(samples) / 2}, samples);
  };
  write_store(folder_ / "s", StoreKind::kAudio,
              {stereo("a", {1, 2, 3, 4, -2, -4, -6, -8}), stereo("b", {1, 2, -2, -4})});
  const Dataset data =
      open("a = { store = 's', shuffle = false, crop = 3, short_items = 'pad', peak = 8 }");
  const MicroBatch batch = data.training(0, 0, 2);
  const at::Tensor audio = tensor(batch, "a");
  ASSERT_THAT(audio.sizes(), ElementsAre(2, 2, 3));
  EXPECT_THAT(integers(audio[0]),
              ::testing::AnyOf(ElementsAre(1, 2, 3, -2, -4, -6), ElementsAre(2, 3, 4, -4, -6, -8)));
  EXPECT_THAT(integers(audio[1]), ElementsAre(2, 4, 0, -4, -8, 0));
  EXPECT_THAT(integers(tensor(batch, "a_length")), ElementsAre(3, 2));
  EXPECT_THAT(integers(load_item(Store(folder_ / "s"), 1, {}, {}, {}, 2).tensor),
              ElementsAre(1, 2, -2, -4));

  write_clips("mono", {3});
  EXPECT_INPUT_ERROR(open("a = { store = ['s', 'mono'] }"), "the same --channels");
}

}  // namespace
}  // namespace lockstep::testing
