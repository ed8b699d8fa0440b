#include <ATen/ATen.h>

#include <numeric>
#include <set>

#include "loader/data_fixture.h"
#include "loader/files.h"
#include "loader/loader.h"
#include "media/array.h"
#include "media/audio.h"
#include "store/shard.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

using AudioData = DataFixture;
using ArrayData = DataFixture;
using PrefetchingLoader = DataFixture;

PackedItem counting_array(std::string name, std::vector<int64_t> shape, int64_t label = kNoLabel) {
  std::vector<float> values(c10::multiply_integers(shape));
  std::iota(values.begin(), values.end(), 0.0F);
  return numbers_item(std::move(name), Encoding::kFloat32, std::move(shape), values, label);
}

TEST_F(AudioData, CropsAreAlignedAndInsideTheirClips) {
  const std::vector<int64_t> lengths = {100, 64, 333, 900};
  write_clips("s", lengths, 3);
  const Dataset data = open("a = { store = 's', crop = 64, align = 16 }");
  EXPECT_THAT(data.keys(), ElementsAre("a", "a_length"));
  const MicroBatch batch = data.training(5, 0, 200);
  EXPECT_EQ(batch.sample_rates.at("a"), 8000);
  const std::vector<int64_t> firsts = starts(batch, "a");
  for (int64_t i = 0; i < 200; ++i) {
    const int64_t clip = firsts[i] / 1000;
    EXPECT_EQ(batch.items[i], fmt::format("a: {}.wav", clip));
    EXPECT_EQ(firsts[i] % 1000 % 16, 0);
    EXPECT_LE((firsts[i] % 1000) + 64, lengths[clip]);
    EXPECT_TRUE(tensor(batch, "a")[i][0].equal((at::arange(64) + firsts[i]) / 32768));
  }
  EXPECT_GT(std::set(firsts.begin(), firsts.end()).size(), 40);
}

TEST_F(AudioData, ASampleDependsOnlyOnSeedAndPosition) {
  write_clips("one", {500, 600, 700, 800, 900});
  write_clips("many", {500, 600, 700, 800, 900}, 2);
  const Dataset one = open("a = { store = 'one', crop = 32 }");
  const Dataset many = open("a = { store = 'many', crop = 32, cache = 'memory' }");
  const at::Tensor all = tensor(one.training(3, 0, 20), "a");
  EXPECT_TRUE(tensor(many.training(3, 7, 6), "a").equal(all.slice(0, 7, 13)));
  EXPECT_FALSE(tensor(one.training(4, 0, 20), "a").equal(all));
  EXPECT_EQ(one.identities(), many.identities());
}

TEST_F(AudioData, PeakIsTheWholeClips) {
  write_store(folder_ / "s", StoreKind::kAudio,
              {numbers_item<float>("a", Encoding::kFloat32, {1, 4}, {0.125, 0.25, 0, -0.5}),
               numbers_item<int16_t>("silent", Encoding::kInt16, {1, 2}, {0, 0})});
  const Dataset data =
      open("a = { store = 's', crop = 2, peak = 0.8, validation = 's', shuffle = false }");
  EXPECT_TRUE(tensor(data.validation(0, 3), "a")
                  .flatten()
                  .allclose(at::tensor({0.2F, 0.4F, 0.0F, -0.8F, 0.0F, 0.0F})));
}

TEST_F(AudioData, ShortClipsFollowThePolicy) {
  write_clips("s", {3, 8});
  const auto with = [&](std::string_view policy) {
    return open(fmt::format("a = {{ store = 's', crop = 8, shuffle = false, {} }}", policy));
  };
  const Dataset dropping = with("short_items = 'drop'");
  EXPECT_EQ(dropping.training_items(), 1);
  EXPECT_THAT(dropping.describe(), HasSubstr("1 dropped as smaller than the crop"));
  const MicroBatch padded = with("short_items = 'pad', pad_value = -1").training(0, 0, 2);
  EXPECT_THAT(integers(tensor(padded, "a_length")), ElementsAre(3, 8));
  EXPECT_THAT(integers(tensor(padded, "a")[0].narrow(1, 1, 4) * 32768),
              ElementsAre(1, 2, -32768, -32768));
  EXPECT_THAT(integers(tensor(with("short_items = 'repeat'").training(0, 0, 1), "a") * 32768),
              ElementsAre(0, 1, 2, 0, 1, 2, 0, 1));
  EXPECT_INPUT_ERROR(with("short_items = 'error'"), "0.wav is 3 long");
  EXPECT_INPUT_ERROR(open("a = { store = 's', crop = 9 }"), "all 2 items are smaller");
}

TEST_F(AudioData, UncroppedClipsArePaddedToTheLongest) {
  write_clips("s", {3, 9, 30});
  const MicroBatch batch =
      open("a = { store = 's', shuffle = false, align = 4 }").training(0, 0, 2);
  EXPECT_THAT(tensor(batch, "a").sizes(), ElementsAre(2, 1, 12));
  EXPECT_THAT(integers(tensor(batch, "a_length")), ElementsAre(3, 9));
  EXPECT_EQ(tensor(batch, "a")[0].narrow(1, 3, 9).abs().sum().item<float>(), 0);
}

TEST_F(AudioData, ValidationCoversHeldOutClipsOnceInConsecutiveCrops) {
  write_clips("s", {100, 250, 100, 399});
  write_file(folder_ / "held.txt",
             "\xef\xbb\xbf"
             "3\r\n\r\n1.wav\r\n");
  const Dataset data = open("a = { store = 's', crop = 100, validation = 'held.txt' }");
  ASSERT_EQ(data.validation_micro_batches(3), 2);
  EXPECT_THAT(starts(data.validation(0, 3), "a"), ElementsAre(1000, 1100, 3000));
  EXPECT_THAT(starts(data.validation(1, 3), "a"), ElementsAre(3100, 3200));
  EXPECT_EQ(data.validation(1, 3).samples, 2);
  EXPECT_THAT(starts(data.training(1, 0, 20), "a"), ::testing::Each(::testing::AnyOf(0, 2000)));
  EXPECT_EQ(open("a.store = 's'").validation_micro_batches(3), 0);
}

TEST_F(AudioData, ExclusionsChangeTheIdentityButNotTheSplit) {
  write_clips("s", std::vector<int64_t>(20, 10));
  const Dataset all = open("a = { store = 's', validation = 0.25 }");
  const int64_t first = starts(all.training(0, 0, 1), "a").front() / 1000;
  write_file(folder_ / "bad.txt", fmt::format("{}.wav\n", first));
  const Dataset fewer = open("a = { store = 's', validation = 0.25, exclude = 'bad.txt' }");
  EXPECT_EQ(fewer.training_items(), 14);
  EXPECT_THAT(starts(fewer.training(0, 0, 14), "a"),
              ::testing::Not(::testing::Contains(1000 * first)));
  EXPECT_EQ(fewer.validation(0, 5).items, all.validation(0, 5).items);
  EXPECT_NE(fewer.identities(), all.identities());
  EXPECT_NE(open("a = { store = 's', validation = 0.25, split_seed = 1 }").identities(),
            all.identities());
  EXPECT_EQ(open("a = { store = 's', validation = 0.25, crop = 5 }").identities(),
            all.identities());
}

TEST_F(AudioData, UnpairedTablesKeepTheirOwnEpochs) {
  write_clips("five", std::vector<int64_t>(5, 4));
  write_clips("seven", std::vector<int64_t>(7, 4));
  const Dataset data = open("a.store = 'five'\nb = { store = 'seven', validation = 'seven' }");
  const auto distinct = [](const auto& all) { return std::set(all.begin(), all.end()).size(); };
  EXPECT_EQ(distinct(starts(data.training(2, 5, 5), "a")), 5);
  EXPECT_EQ(distinct(starts(data.training(2, 7, 7), "b")), 7);
  EXPECT_THAT(starts(data.validation(1, 4), "a"), ElementsAre(4000, 0, 1000));
  EXPECT_THAT(starts(data.validation(1, 4), "b"), ElementsAre(4000, 5000, 6000));
}

TEST_F(AudioData, FramesStayAlignedWithTheirAudio) {
  const std::vector<int64_t> lengths = {803, 640, 999};
  write_clips("audio", lengths);
  std::vector<PackedItem> frames = {counting_array("unused.npy", {2, 5})};
  for (int64_t i = 2; i >= 0; --i) {  // One frame more, or two fewer, than the ratio gives.
    frames.push_back(
        counting_array(fmt::format("{}.npy", i), {2, (lengths[i] / 8) + 1 - (3 * (i % 2))}));
  }
  write_store(folder_ / "frames", StoreKind::kArray, frames);
  const std::string audio = "z = { store = 'audio', crop = 64, validation = 0.3 }\n";
  const Dataset data = open(audio + "m = { store = 'frames', paired_with = 'z', ratio = '1/8' }");
  for (const MicroBatch& batch : {data.training(1, 0, 300), data.validation(0, 100)}) {
    EXPECT_THAT(tensor(batch, "m").sizes(), ElementsAre(batch.samples, 2, 8));
    const std::vector<int64_t> firsts = starts(batch, "z");
    for (int64_t i = 0; i < batch.samples; ++i) {
      ASSERT_EQ(batch.items[batch.samples + i], fmt::format("m: {}.npy", firsts[i] / 1000));
      ASSERT_TRUE((tensor(batch, "m")[i][0] * 8).equal(at::arange(8.0) * 8 + firsts[i] % 1000));
    }
  }
  EXPECT_INPUT_ERROR(open(audio + "m = { store = 'frames', paired_with = 'z', ratio = 0.25 }"),
                     "data.m.ratio: is 1/4, but");
  EXPECT_INPUT_ERROR(open(audio + "m = { store = 'frames', paired_with = 'z', ratio = '1/5' }"),
                     "needs data.z.crop to be a multiple of 5");
  const Dataset whole =
      open(audio + "m = { store = 'frames', paired_with = 'z', share_crop = false }");
  EXPECT_GE(tensor(whole.training(1, 0, 2), "m").size(2), 78);
}

TEST_F(AudioData, MistakesAreNamed) {
  write_clips("s", {10, 10, 10});
  write_clips("fewer", {10, 10});
  write_file(folder_ / "all.txt", "0\n1\n2\n");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"a.store = 'none'", "data.a: there is no store at"},
      {"a = { store = 's', crop = 1000, align = 256 }", "use 768 or 1024"},
      {"a = { store = 's', crop = [2, 2] }", "data.a.crop: of audio must be one length"},
      {"a = { store = 's', flip = true }", "data.a.flip: does not apply"},
      {"a = { store = 's', kind = 'image' }", "must be of kind \"image\""},
      {"a = { store = 's', sample_rate = 16000 }", "--sample-rate 16000"},
      {"a = { store = 's', classes = 2 }", "needs labels"},
      {"a = { store = 's', validation = 1 }", "below 1"},
      {"a = { store = 's', validation = 'all.txt' }", "nothing is left to train on"},
      {"a = { store = 's', exclude = 'none.txt' }", "data.a.exclude: cannot read"},
      {"a = { store = 's', scale = '1/0' }", "a fraction such as"},
      {"a.store = 's'\na_label.store = 's'", "keeps the name 'a_label'"},
      {"a.store = 's'\nb = { store = 'fewer', paired_with = 'a' }", "data.b: 2.wav of"},
      {"a.store = 's'\nb = { store = 's', paired_with = 'c' }", "no other data table 'c'"},
      {"a.store = 's'\nb = { store = 's', paired_with = 'a', crop = 2 }", "follows from data.a"},
      {"a = { store = 's', paired_with = 'b' }\nb = { store = 's', paired_with = 'a' }",
       "is itself paired"},
      {"a = { store = 's', validation = 'fewer' }\nb = { store = 's', paired_with = 'a' }",
       "data.b.validation: must name a store"},
  };
  for (const auto& entry : cases)
    EXPECT_INPUT_ERROR(open(entry.first), entry.second) << entry.first;
}

TEST_F(ArrayData, KeepShapesValuesAndLabels) {
  write_store(folder_ / "s", StoreKind::kArray,
              {numbers_item<uint8_t>("a", Encoding::kUint8, {2, 2}, {0, 51, 102, 255}, 1)}, 9,
              {"cat", "dog"});
  const Dataset data = open("a.store = 's'");
  EXPECT_THAT(data.keys(), ElementsAre("a", "a_label"));
  const MicroBatch batch = data.training(0, 0, 1);
  EXPECT_TRUE(tensor(batch, "a").equal(at::tensor({0.F, 51.F, 102.F, 255.F}).view({1, 2, 2})));
  EXPECT_TRUE(tensor(batch, "a_label").equal(at::ones({1}, at::kLong)));

  const Dataset scaled = open(
      "a = { store = 's', reshape = [1, 2, -1], scale = '1/255', normalize = { mean = 0.5, std = "
      "0.5 } }");
  const at::Tensor values = tensor(scaled.training(0, 0, 1), "a");
  EXPECT_THAT(values.sizes(), ElementsAre(1, 1, 2, 2));
  EXPECT_THAT(integers(values * 1000), ElementsAre(-1000, -600, -200, 1000));
  EXPECT_INPUT_ERROR(open("a = { store = 's', reshape = [3, -1] }"), "does not fit");
  EXPECT_INPUT_ERROR(open("a = { store = 's', shape = [2, 3] }"), "is [2, 2]");
  EXPECT_INPUT_ERROR(open("a = { store = 's', classes = 1 }"), "has the label 1");
  EXPECT_INPUT_ERROR(open("a = { store = 's', normalize.mean = [1, 2, 3] }"), "for 3 channels");
}

TEST_F(ArrayData, WideIntegersStayExact) {
  constexpr int64_t kLarge = (int64_t{1} << 60) + 1;
  write_store(folder_ / "s", StoreKind::kArray,
              {numbers_item<int64_t>("a", Encoding::kInt64, {}, {kLarge})});
  const at::Tensor values = tensor(open("a.store = 's'").training(0, 0, 1), "a");
  EXPECT_THAT(values.sizes(), ElementsAre(1));
  EXPECT_EQ(values.item<int64_t>(), kLarge);
}

TEST_F(ArrayData, AreCutAlongTheAxisThatVaries) {
  write_store(folder_ / "s", StoreKind::kArray,
              {counting_array("a", {3, 2}), counting_array("b", {1, 2})});
  write_store(folder_ / "v", StoreKind::kArray, {counting_array("c", {2, 2})});
  const Dataset data = open(
      "a = { store = 's', shuffle = false, validation = 'v', pad_value = -9, normalize.mean = [0, "
      "100] }");
  const MicroBatch batch = data.training(0, 0, 2);
  EXPECT_THAT(integers(tensor(batch, "a")),
              ElementsAre(0, -99, 2, -97, 4, -95, 0, -99, -9, -9, -9, -9));
  EXPECT_THAT(integers(tensor(batch, "a_length")), ElementsAre(3, 1));
  EXPECT_THAT(integers(tensor(data.validation(0, 1), "a")), ElementsAre(0, -99, 2, -97));
  EXPECT_INPUT_ERROR(open("a = { store = 's', axis = 1 }"), "a is [3, 2] and b is [1, 2]");
}

TEST_F(ArrayData, NeighboursReadTogetherEqualThoseReadAlone) {
  std::vector<PackedItem> items;
  for (int64_t i = 0; i < 150; ++i) {  // Every 70th is too large to join its neighbours.
    std::vector<int32_t> values(3 * (i % 70 == 69 ? 2000 : 300 + i));
    std::iota(values.begin(), values.end(), 10'000 * i);
    items.push_back(numbers_item(fmt::format("{:03}", i), Encoding::kInt32,
                                 {3, std::ssize(values) / 3}, values));
  }
  write_store(folder_ / "s", StoreKind::kArray, items, 60);
  const Dataset data = open("a = { store = 's', shuffle = false, crop = 20 }");
  const at::Tensor together = tensor(data.training(0, 5, 160), "a");
  for (int64_t i = 0; i < 160; ++i)
    EXPECT_TRUE(together[i].equal(tensor(data.training(0, 5 + i, 1), "a")[0])) << i;
}

TEST_F(ArrayData, CropsOfLongRowsAndOfPlanesMatchSlices) {
  write_store(folder_ / "s", StoreKind::kArray, {counting_array("a", {2, 3, 9000})});
  const at::Tensor whole = at::arange(54'000.0).view({2, 3, 9000});
  const at::Tensor runs = tensor(open("a = { store = 's', crop = 5 }").training(0, 0, 1), "a")[0];
  EXPECT_TRUE(runs.equal(whole.narrow(2, runs.min().item<int64_t>(), 5)));

  const Dataset data = open("a = { store = 's', crop = [2, 8000], flip = true }");
  int64_t flipped = 0;
  for (const at::Tensor& sample : tensor(data.training(0, 0, 20), "a").unbind()) {
    const auto first = sample.min().item<int64_t>();
    const at::Tensor slice = whole.narrow(1, first / 9000, 2).narrow(2, first % 9000, 8000);
    flipped += sample.equal(slice) ? 0 : 1;
    EXPECT_TRUE(sample.equal(slice) || sample.equal(slice.flip(2)));
  }
  EXPECT_THAT(flipped, ::testing::AllOf(::testing::Gt(3), ::testing::Lt(17)));
}

TEST_F(ArrayData, AValidationStoresLabelsAreMatchedByName) {
  write_store(folder_ / "s", StoreKind::kArray,
              {counting_array("a", {2}, 0), counting_array("b", {2}, 1)}, 9, {"cat", "dog"});
  write_store(folder_ / "v", StoreKind::kArray, {counting_array("c", {2}, 0)}, 9, {"dog"});
  write_store(folder_ / "w", StoreKind::kArray, {counting_array("c", {3}, 0)}, 9, {"dog"});
  EXPECT_THAT(
      integers(tensor(open("a = { store = 's', validation = 'v' }").validation(0, 4), "a_label")),
      ElementsAre(1));
  EXPECT_INPUT_ERROR(open("a = { store = 'v', validation = 's' }"), "has the label 'cat'");
  EXPECT_INPUT_ERROR(open("a = { store = 's', validation = 'w' }"), "samples of shape [3]");
}

TEST_F(ArrayData, ExamplesHaveTheShapesThatTheRecipeStates) {
  const MicroBatch batch = example_micro_batch(
      tables("a = { store = 'x', sample_rate = 16000, crop = 512 }\n"
             "b = { store = 'x', shape = [80, -1], paired_with = 'a', ratio = '1/256' }\n"
             "c = { store = 'x', resize = 40, crop = [32, 24], classes = 3 }"),
      4);
  EXPECT_THAT(tensor(batch, "a").sizes(), ElementsAre(4, 1, 512));
  EXPECT_THAT(tensor(batch, "b").sizes(), ElementsAre(4, 80, 2));
  EXPECT_THAT(tensor(batch, "c").sizes(), ElementsAre(4, 3, 32, 24));
  EXPECT_THAT(integers(tensor(batch, "c_label")), ElementsAre(0, 1, 2, 0));
  EXPECT_EQ(batch.sample_rates.at("a"), 16000);
  EXPECT_INPUT_ERROR(example_micro_batch(tables("a = { store = 'x', crop = 4 }"), 1),
                     "state `kind`");
}

TEST_F(ArrayData, FilesGetTheTablesValuesButNoCrop) {
  write_file(folder_ / "a.wav", encode_wav({8000, {0.125F, -0.25F, 0, 0}}));
  const DataOptions audio = tables("a = { store = 'x', peak = 1, crop = 2 }").at("a");
  EXPECT_TRUE(load_file(folder_ / "a.wav", StoreKind::kAudio, audio)
                  .tensor.equal(at::tensor({0.5F, -1.F, 0.F, 0.F}).view({1, 1, 4})));
  EXPECT_EQ(load_file(folder_ / "a.wav", StoreKind::kAudio, {}, 16000).tensor.size(2), 8);

  write_file(folder_ / "a.npy", encode_npy({ElementType::kUInt8, {2, 2}, "\1\2\3\4"}));
  const DataOptions array =
      tables("a = { store = 'x', scale = 2, normalize.mean = [1, 2] }").at("a");
  const at::Tensor values = load_file(folder_ / "a.npy", StoreKind::kArray, array).tensor;
  EXPECT_THAT(integers(values), ElementsAre(1, 3, 4, 6));
  EXPECT_THAT(integers(restore_values(values, array)), ElementsAre(1, 2, 3, 4));
  EXPECT_INPUT_ERROR(load_file(folder_ / "a.npy", StoreKind::kAudio), "a.npy");
}

TEST_F(PrefetchingLoader, GivesARanksMicroBatchesInOrderOnAnyThreads) {
  write_clips("s", {500, 600, 700, 800, 900});
  const Dataset data = open("a = { store = 's', crop = 32 }");
  for (const int64_t threads : {0, 1, 5}) {
    DataLoader loader(data, {.seed = 9,
                             .batch = 8,
                             .micro_batch = 2,
                             .first_micro_batch = 1,
                             .end_micro_batch = 4,
                             .first_step = 6,
                             .threads = threads});
    for (int64_t step = 6; step < 40; ++step) {
      const std::vector<MicroBatch> batches = loader.next();
      ASSERT_EQ(batches.size(), 3);
      for (int64_t i = 0; i < 3; ++i) {
        ASSERT_EQ(starts(batches[i], "a"),
                  starts(data.training(9, (8 * step) + 2 + (2 * i), 2), "a"));
      }
    }
  }
}

TEST_F(PrefetchingLoader, ReportsDamageAtItsOwnStep) {
  write_clips("s", {50, 50, 50}, 1);
  flip_byte(folder_ / "s" / shard_name(2), ShardLayout::kBytesStart + 7);
  const Dataset data = open("a = { store = 's', shuffle = false }");
  DataLoader loader(data, {.threads = 3});
  EXPECT_EQ(loader.next().at(0).items.at(0), "a: 0.wav");
  EXPECT_EQ(loader.next().at(0).items.at(0), "a: 1.wav");
  EXPECT_INPUT_ERROR(loader.next(), "shard-00002.h5 is damaged");
}

TEST_F(PrefetchingLoader, ReusesMemoryOnlyOnceNoViewOfItIsLeft) {
  write_clips("s", {30'000});
  const Dataset data = open("a = { store = 's', crop = 20000 }");
  at::Tensor view = tensor(data.training(0, 0, 4), "a")[0];
  const void* memory = view.data_ptr();
  const at::Tensor copy = view.clone();
  const at::Tensor other = tensor(data.training(0, 4, 4), "a");
  EXPECT_TRUE(view.equal(copy));
  view.reset();
  EXPECT_EQ(tensor(data.training(0, 8, 3), "a").data_ptr(), memory);
}

TEST_F(PrefetchingLoader, NeedsNoTables) {
  const Dataset data = open("");
  const auto batches =
      DataLoader(data, {.batch = 6, .micro_batch = 3, .end_micro_batch = 2}).next();
  ASSERT_EQ(batches.size(), 2);
  EXPECT_EQ(batches[1].samples, 3);
  EXPECT_TRUE(batches[1].tensors.empty());
}

}  // namespace
}  // namespace lockstep::testing
