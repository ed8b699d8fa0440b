// How augmentations fit into the loader. tests/e2e/test_augmentation.py compares each with
// torchvision or torchaudio.

#include <ATen/ATen.h>
#include <rapidcheck.h>

#include <numeric>

#include "loader/augment/augmentation.h"
#include "loader/augment/sounds.h"
#include "loader/data_fixture.h"
#include "media/raster.h"
#include "signal/sinc_resampler.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

constexpr std::string_view kEveryPictureAugmentation =
    "augment = [{ type = 'random_resized_crop' }, { type = 'affine', degrees = 20 }, "
    "{ type = 'color_jitter', contrast = 0.4, hue = 0.1 }, { type = 'rand_augment' }, "
    "{ type = 'erasing', value = 'random' }]";
constexpr std::string_view kEverySoundAugmentation =
    "augment = [{ type = 'speed', range = [0.9, 1.1] }, { type = 'gain', gain_db = [-6, 6] }, "
    "{ type = 'reverb', store = 'other' }, { type = 'noise', store = 'other', snr = [0, 20] }]";

at::Tensor keyed_floats(int64_t seed, at::IntArrayRef shape) {
  at::Tensor values = at::empty(shape);
  Random random{Key(seed)};
  std::generate_n(values.data_ptr<float>(), values.numel(), [&] { return random.uniform() - 0.5; });
  return values;
}

std::span<float> span_of(const at::Tensor& values) {
  return {values.data_ptr<float>(), static_cast<size_t>(values.numel())};
}

class Augmented : public DataFixture {
 protected:
  /// Red is the row and green the column of a pixel's centre, times `step`; blue is 255.
  void write_places(const std::string& store, const std::vector<PixelSize>& sizes,
                    int64_t step = 2) const {
    std::vector<PackedItem> items;
    for (const auto [height, width] : sizes) {
      std::vector<uint8_t> rgb;
      for (int64_t i = 0; i < height * width; ++i) {
        for (const int64_t place : {i / width, i % width})
          rgb.push_back((place * step) + (step / 2));
        rgb.push_back(255);
      }
      measure_pixels(items.emplace_back(numbers_item(fmt::format("{}.png", items.size()),
                                                     Encoding::kUint8, {3, height, width}, rgb)),
                     rgb);
    }
    write_store(folder_ / store, StoreKind::kImage, items);
  }

  void write_sounds(const std::string& store, const std::vector<at::Tensor>& sounds,
                    StoreKind kind = StoreKind::kAudio) const {
    std::vector<PackedItem> items;
    for (const at::Tensor& sound : sounds) {
      const std::span<float> values = span_of(sound);
      items.push_back(numbers_item(fmt::format("{}.wav", items.size()), Encoding::kFloat32,
                                   sound.sizes().vec(), std::vector(values.begin(), values.end())));
    }
    write_store(folder_ / store, kind, items);
  }

  at::Tensor drawn(const std::string& toml, int64_t samples) const {
    return tensor(open(toml).training(3, 0, samples), "a");
  }
};

TEST_F(Augmented, ASampleDependsOnlyOnTheSeedAndItsPosition) {
  write_places("pictures", {{40, 50}, {64, 33}});
  write_sounds("sounds", {keyed_floats(1, {1, 900}), keyed_floats(2, {1, 700})});
  write_sounds("other", {keyed_floats(3, {1, 90}), keyed_floats(4, {1, 2000})});
  for (const std::string& table :
       {fmt::format("a = {{ store = 'pictures', crop = 24, {} }}", kEveryPictureAugmentation),
        fmt::format("a = {{ store = 'sounds', crop = 500, {} }}", kEverySoundAugmentation)}) {
    const at::Tensor all = drawn(table, 12);
    EXPECT_EQ(std::get<0>(at::unique_dim(all, 0)).size(0), 12);
    const Dataset data = open(table);
    for (int64_t position = 11; position >= 0; --position) {
      EXPECT_TRUE(tensor(data.training(3, position, 1), "a")[0].equal(all[position]));
    }
    EXPECT_FALSE(tensor(data.training(4, 0, 12), "a").equal(all));
  }
}

TEST_F(Augmented, ValidationAndSkippedSamplesAreAsWithoutIt) {
  write_places("s", {{40, 50}, {64, 33}, {35, 35}});
  const auto table = [](std::string_view more) {
    return fmt::format(
        "[a]\nstore = 's'\nvalidation = 's'\nresize = 28\ncrop = 24\nflip = true\n{}", more);
  };
  const Dataset plain = open(table(""));
  const at::Tensor validated = tensor(plain.validation(0, 3), "a");
  DataTables every = tables(table(kEveryPictureAugmentation));
  EXPECT_TRUE(tensor(Dataset(every).validation(0, 3), "a").equal(validated));
  every.at("a").validates_all = true;
  EXPECT_TRUE(tensor(Dataset(every).validation(0, 3), "a").equal(validated));

  const at::Tensor some = drawn(table("augment = { type = 'random_resized_crop', p = 0.3 }"), 300);
  const at::Tensor alike = some.eq(tensor(plain.training(3, 0, 300), "a")).flatten(1).all(1);
  EXPECT_NEAR(alike.sum().item<double>(), 210, 25);
}

TEST_F(Augmented, ResizedCropsEnlargeSmallPictures) {
  write_places("s", {{1, 1}, {5, 70}, {40, 40}});
  const Dataset data =
      open("a = { store = 's', crop = 32, augment = { type = 'random_resized_crop' } }");
  EXPECT_EQ(data.training_items(), 3);
  const MicroBatch batch = data.training(0, 0, 30);
  EXPECT_TRUE(tensor(batch, "a").select(1, 2).eq(1).all().item<bool>());
  EXPECT_TRUE(batch.true_lengths.empty());
}

TEST_F(Augmented, PartnersFollowTheGeometryAtTheirRatioButNotTheColours) {
  write_places("high", {{101, 120}, {90, 77}});
  write_places("low", {{50, 60}, {45, 38}}, 4);
  const MicroBatch batch = open(R"(
    low = { store = 'low', paired_with = 'high', ratio = 0.5, scale = 255 }
    same = { store = 'high', paired_with = 'high', scale = 255 }
    [high]
    store = 'high'
    crop = 48
    flip = true
    scale = 255
    augment = [
      { type = 'random_resized_crop', scale = [0.3, 1] },
      { type = 'affine', degrees = 40, translate = 0.2, shear = 9, interpolation = 'bilinear' },
      { type = 'color_jitter', brightness = [0.5, 0.5] },
    ])")
                               .training(0, 0, 40);
  EXPECT_TRUE(tensor(batch, "same").allclose(tensor(batch, "high") * 2));
  const at::Tensor halved = at::avg_pool2d(tensor(batch, "same"), 2);
  const at::Tensor low = tensor(batch, "low");
  const at::Tensor inside = at::minimum(halved, low).narrow(1, 2, 1) > 254.9;
  EXPECT_LT(inside.to(at::kFloat).mean().item<float>(), 0.9);
  const at::Tensor error = (halved - low).abs().masked_select(inside);
  // Half a pixel of `high` is one level.
  EXPECT_LT(error.mean().item<float>(), 0.3);
  EXPECT_LT(error.max().item<float>(), 2);
}

TEST_F(Augmented, MasksFollowByNearestNeighbourAndIgnoreWhatComesFromOutside) {
  constexpr int64_t kWidth = 50;
  write_places("pictures", {{40, kWidth}});
  Raster mask{kWidth, 40, 1, 16, std::vector<uint16_t>(40 * kWidth)};
  std::iota(mask.samples.begin(), mask.samples.end(), 0);
  write_store(folder_ / "masks", StoreKind::kMask,
              {{"0.png", Encoding::kPng16, {40, kWidth}, kNoLabel, encode_raster_png(mask)}});
  const auto check = [&](std::string_view options, double tolerance) {
    const MicroBatch batch =
        open(fmt::format("mask = {{ store = 'masks', paired_with = 'a' }}\n"
                         "places = {{ store = 'pictures', paired_with = 'a', scale = 255 }}\n"
                         "a = {{ store = 'pictures', {} }}",
                         options))
            .training(0, 0, 60);
    const at::Tensor labels = tensor(batch, "mask");
    const at::Tensor places = tensor(batch, "places");
    const at::Tensor inside = places.select(1, 2) > 0;
    EXPECT_FALSE(inside.all().item<bool>());
    EXPECT_TRUE(labels.ne(-100).equal(inside)) << options;
    const at::Tensor named = at::stack({labels.floor_divide(kWidth), labels.remainder(kWidth)}, 1);
    const at::Tensor error = (named - ((places.narrow(1, 0, 2) - 1) / 2)).abs().amax(1);
    EXPECT_LT(error.masked_select(inside).max().item<double>(), tolerance) << options;
  };
  check("augment = { type = 'rand_augment' }", 1e-3);
  check("crop = 44, short_items = 'pad', augment = { type = 'affine', degrees = 45 }", 1e-3);
  check(fmt::format("crop = 32, flip = true, {}", kEveryPictureAugmentation), 0.8);

  const auto as_floats = [&](std::string_view option) {
    return open(
        fmt::format("mask = {{ store = 'masks', paired_with = 'a', scale = 0.5{} }}\n"
                    "a = {{ store = 'pictures', augment = {{ type = 'affine', degrees = 45 }} }}",
                    option));
  };
  EXPECT_INPUT_ERROR(as_floats(""), "from outside the picture");
  EXPECT_EQ(tensor(as_floats(", pad_value = 0").training(0, 0, 9), "mask").min().item<float>(), 0);
}

TEST_F(Augmented, PaddingIsNeverTouched) {
  write_places("small", {{10, 14}});
  const std::string changes =
      "normalize = { mean = 0.5, std = 0.2 }, augment = [{ type = 'affine', degrees = 30 }, "
      "{ type = 'color_jitter', contrast = 0.5 }, { type = 'erasing', p = 1 }] }";
  const at::Tensor bare = drawn("a = { store = 'small', " + changes, 20);
  EXPECT_TRUE(
      drawn("a = { store = 'small', crop = 16, short_items = 'pad', pad_value = 9, " + changes, 20)
          .equal(at::constant_pad_nd(bare, {0, 2, 0, 6}, 9)));

  write_sounds("short", {keyed_floats(1, {1, 300})});
  write_sounds("other", {keyed_floats(3, {1, 90})});
  const MicroBatch batch =
      open(fmt::format(
               "a = {{ store = 'short', crop = 400, short_items = 'pad', pad_value = 9, {} }}",
               kEverySoundAugmentation))
          .training(0, 0, 20);
  const at::Tensor beyond = at::arange(400) >= tensor(batch, "a_length").unsqueeze(1);
  EXPECT_TRUE(tensor(batch, "a").squeeze(1).eq(9).equal(beyond));
}

TEST_F(Augmented, ArraysAreWarpedAndErasedAsPictures) {
  const at::Tensor digit = keyed_floats(1, {6, 6}) * 500;
  write_sounds("s", {digit}, StoreKind::kArray);
  EXPECT_TRUE(
      drawn("a = { store = 's', scale = 2, augment = { type = 'affine', degrees = [90, 90] } }",
            1)[0]
          .equal(digit.rot90(-1) * 2));
  EXPECT_INPUT_ERROR(open("a = { store = 's', crop = 4, augment = { type = 'erasing' } }"),
                     "data.a.augment: of arrays needs float32 values, and a crop of two");
}

TEST_F(Augmented, SpeedChangesTheLengthsOfAllChannelsAndPartners) {
  const at::Tensor stereo = keyed_floats(1, {2, 1000});
  const at::Tensor coarse = keyed_floats(2, {1, 500});
  write_sounds("stereo", {stereo});
  write_sounds("coarse", {coarse});
  const MicroBatch batch = open(R"(
    a = { store = 'stereo', align = 64, augment = { type = 'speed', factors = [0.9, 1, 1.1] } }
    b = { store = 'coarse', paired_with = 'a', ratio = 0.5 })")
                               .training(0, 0, 90);
  ASSERT_THAT(tensor(batch, "a").sizes(), ElementsAre(90, 2, 1152));
  ASSERT_THAT(tensor(batch, "b").sizes(), ElementsAre(90, 1, 576));
  const std::vector<int64_t> lengths = integers(tensor(batch, "a_length"));
  EXPECT_EQ(batch.true_lengths.at("a").at(2), lengths);
  EXPECT_EQ(integers(tensor(batch, "b_length") * 2), lengths);
  for (const auto& [tenths, length] : {std::pair{9, 1112}, {10, 1000}, {11, 910}}) {
    EXPECT_NEAR(std::ranges::count(lengths, length), 30, 14);
    const int64_t sample = std::ranges::find(lengths, length) - lengths.begin();
    const auto expect_played = [&](const at::Tensor& found, const at::Tensor& stored) {
      const at::Tensor played = SincResampler(tenths, 10)(stored);
      EXPECT_TRUE(found.allclose(at::constant_pad_nd(played, {0, found.size(1) - played.size(1)}),
                                 0, 1e-5));
    };
    expect_played(tensor(batch, "a")[sample], stereo);
    expect_played(tensor(batch, "b")[sample], coarse);
  }
}

TEST_F(Augmented, ACropAtAnotherSpeedIsAWindowOfTheWholeAndIsFull) {
  const at::Tensor clip = keyed_floats(1, {1, 300});
  write_sounds("s", {clip});
  const auto crops = [&](std::string_view options) {
    return drawn(
        fmt::format("a = {{ store = 's', {}, augment = {{ type = 'speed', range = 1.237 }} }}",
                    options),
        60);
  };
  const at::Tensor whole = SincResampler(1237, 1000)(clip);
  const at::Tensor errors = (crops("crop = 238") - whole.unfold(1, 238, 1)).abs().amax(2);
  EXPECT_LT(errors.amin(1).max().item<float>(), 1e-5);
  EXPECT_LT(errors.amin(0).max().item<float>(), 1e-5);  // Every start is drawn.
  EXPECT_TRUE(crops("crop = 250")[0].allclose(SincResampler(12, 10)(clip), 0, 1e-5));
  EXPECT_TRUE(
      crops("crop = 486, short_items = 'repeat'")[0].allclose(whole.repeat({1, 2}), 0, 1e-5));
}

TEST_F(Augmented, BucketsSortByTheLengthAtTheDrawnSpeed) {
  write_clips("s", std::vector<int64_t>(512, 200));
  DataTables all = tables(
      "a = { store = 's', bucket_by_length = true, augment = { type = 'speed', range = [0.5, 2] } "
      "}");
  all.at("a").step_samples = 16;
  const Dataset data(all);
  double filled = 0;
  double padded = 0;
  for (int64_t first = 0; first < 512; first += 16) {
    const MicroBatch batch = data.training(3, first, 16);
    filled += tensor(batch, "a_length").sum().item<double>();
    padded += static_cast<double>(tensor(batch, "a").numel());
  }
  EXPECT_GT(filled / padded, 0.95);  // Unsorted, it is about a half.
}

TEST_F(Augmented, NoiseMeetsItsRatioFromAnyStartAndGoesRound) {
  const at::Tensor stereo = keyed_floats(1, {2, 50});
  const at::Tensor brief = keyed_floats(2, {1, 7});
  const at::Tensor lasting = keyed_floats(3, {1, 53});
  write_sounds("s", {stereo});
  write_sounds("noises", {brief, lasting});
  write_sounds("silence", {at::zeros({1, 9})});
  const at::Tensor added =
      drawn("a = { store = 's', augment = { type = 'noise', store = 'noises', snr = [5, 15] } }",
            200) -
      stereo;
  const at::Tensor snr = 20 * (stereo.norm() / added.flatten(1).norm(2, 1)).log10();
  EXPECT_NEAR(snr.min().item<float>(), 5.2, 0.2);
  EXPECT_NEAR(snr.max().item<float>(), 14.8, 0.2);
  EXPECT_TRUE(added.select(1, 0).allclose(added.select(1, 1), 0, 1e-6));
  const at::Tensor stretches =
      at::cat({brief.repeat({1, 8}).unfold(1, 50, 1), lasting.unfold(1, 50, 1)}, 1);
  const at::Tensor likeness = at::cosine_similarity(added.narrow(1, 0, 1), stretches, 2);
  EXPECT_GT(likeness.amax(1).min().item<float>(), 0.9999);
  EXPECT_GT(likeness.amax(0).min().item<float>(), 0.9999);
  EXPECT_TRUE(drawn("a = { store = 's', augment = [{ type = 'noise', store = 'silence', snr = 0 }, "
                    "{ type = 'reverb', store = 'silence' }] }",
                    1)[0]
                  .equal(stereo));
}

TEST_F(Augmented, TheIdentityFollowsTheContentsOfASoundStore) {
  for (const char* store : {"first", "moved"}) write_sounds(store, {keyed_floats(1, {1, 9})});
  write_sounds("other", {keyed_floats(2, {1, 9})});
  const auto identity = [&](std::string_view store) {
    return augmentation_identity(
        tables(fmt::format("a = {{ store = 's', augment = {{ type = 'reverb', store = '{}' }} }}",
                           store))
            .at("a"));
  };
  EXPECT_EQ(identity("first"), identity("moved"));
  EXPECT_NE(identity("first"), identity("other"));
  EXPECT_EQ(augmentation_identity(tables("a = { store = 's' }").at("a")), "");
}

TEST_F(Augmented, MistakesAreNamedAtTheStart) {
  write_places("pictures", {{8, 8}});
  write_sounds("mono", {keyed_floats(1, {1, 64})});
  write_sounds("stereo", {keyed_floats(1, {2, 64})});
  write_sounds("mel", {keyed_floats(1, {3, 16})}, StoreKind::kArray);
  const auto with = [&](std::string_view store, std::string_view list, std::string_view more = "") {
    open(fmt::format("[a]\nstore = '{}'\naugment = [{}]\n{}", store, list, more));
  };
  const char* speed = "{ type = 'speed', range = [0.9, 1.1] }";
  EXPECT_INPUT_ERROR(with("pictures", "{ type = 'colour_jitter' }"), "'color_jitter'");
  EXPECT_INPUT_ERROR(with("pictures", speed), "speed does not apply to a store of kind \"image\"");
  EXPECT_INPUT_ERROR(with("pictures", "{ type = 'random_resized_crop' }"), "the table's `crop`");
  EXPECT_INPUT_ERROR(with("pictures", "{ type = 'affine', fill = 128 }"),
                     "data.a.augment.affine.fill: must be from 0 (black) to 1 (white), but is 128");
  EXPECT_INPUT_ERROR(with("pictures", "{ type = 'affine', degrees = [9, 1] }"), "[least, most]");
  EXPECT_INPUT_ERROR(with("pictures", "{ type = 'erasing', value = [0, 0] }"), "the 3 channels");
  EXPECT_INPUT_ERROR(with("pictures", "{ type = 'rand_augment', magnitude = 31 }"), "below");
  EXPECT_INPUT_ERROR(with("mono", "{ type = 'speed' }"), "either `range` or `factors`");
  EXPECT_INPUT_ERROR(with("mono", fmt::format("{0}, {0}", speed)), "keep one");
  EXPECT_INPUT_ERROR(with("mono", "{ type = 'reverb', store = 'mel' }"), "needs a store of audio");
  EXPECT_INPUT_ERROR(with("mono", "{ type = 'reverb', store = 'stereo' }"), "has 2 channels");
  EXPECT_INPUT_ERROR(with("mono", speed, "[b]\nstore = 'mel'\npaired_with = 'a'\nratio = 0.25"),
                     "data.b: a store of kind \"array\" cannot follow the augmentation speed");
  EXPECT_INPUT_ERROR(with("mono", speed, "paired_with = 'b'\n[b]\nstore = 'mono'"),
                     "speed changes the geometry, which follows from data.b");
}

TEST(AugmentationKernels, SpeedIsTheSincResamplersForAnyFactorAndWindow) {
  EXPECT_TRUE(rc::check([](int64_t seed) {
    Random random{Key(seed)};
    const int64_t inputs = random.integer(1, 40);
    const int64_t outputs = inputs + (inputs > 20 ? -1 : 1) * random.integer(1, 20);
    const at::Tensor clip = keyed_floats(seed, {random.integer(1, 200)});
    const at::Tensor whole = SincResampler(inputs, outputs)(clip);
    const int64_t first = random.integer(0, whole.numel() - 1);
    const at::Tensor found = at::empty({whole.numel() - first});
    const SpeedFilter filter(inputs, outputs);
    constexpr int64_t kSilence = 300;
    const at::Tensor padded = at::constant_pad_nd(clip, {kSilence, kSilence});
    filter.run(&span_of(padded)[kSilence + filter.first_input(first)], first, span_of(found));
    RC_ASSERT(found.allclose(whole.slice(0, first), 0, 1e-5));
  }));
}

TEST(AugmentationKernels, ConvolutionIsRightForAnyLengths) {
  EXPECT_TRUE(rc::check([](int64_t seed) {
    Random random{Key(seed)};
    const auto length = [&](int64_t bits) {
      return random.integer(1, int64_t{1} << random.integer(0, bits));
    };
    const at::Tensor signal = keyed_floats(seed, {length(14)});
    const at::Tensor response = keyed_floats(~seed, {length(12)});
    const int64_t first = random.integer(0, response.numel() - 1);
    const int64_t size = 1 << 15;
    const at::Tensor whole =
        at::fft_irfft(at::fft_rfft(signal, size) * at::fft_rfft(response, size));
    convolve_in_place(span_of(signal), span_of(response), first);
    RC_ASSERT(signal.allclose(whole.narrow(0, first, signal.numel()), 0, 1e-4));
  }));
}

}  // namespace
}  // namespace lockstep::testing
