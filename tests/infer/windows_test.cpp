#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "infer/blender.h"
#include "infer/journal.h"
#include "infer/long_input.h"
#include "infer/result_file.h"
#include "media/audio.h"
#include "support/files.h"

namespace lockstep {
namespace {

at::Tensor window_of(at::Tensor tensor, const std::vector<Cut>& cuts) {
  for (const Cut& cut : cuts) tensor = tensor.narrow(cut.dim, cut.start, cut.length);
  return tensor;
}

RC_GTEST_PROP(Windows, GiveTheWholePassOfALocalNetwork, ()) {
  const auto stride = *rc::gen::inRange<int64_t>(1, 4);
  const auto reach = *rc::gen::inRange<int64_t>(0, 3);
  const int64_t overlap = 4 * reach * stride;
  const int64_t size = overlap + (stride * *rc::gen::inRange<int64_t>(1, 8));
  const auto height = *rc::gen::inRange<int64_t>(1, 3 * size);
  const auto width = *rc::gen::inRange<int64_t>(1, 3 * size);
  const at::Tensor input = at::rand({1, 1, height, width}, at::kDouble);
  const at::Tensor weight = at::rand({4, 1, (2 * reach) + 1, (2 * reach) + 1}, at::kDouble);
  const auto network = [&](const at::Tensor& x) {
    return at::pixel_shuffle(at::conv2d(x, weight, {}, {stride, stride}, {reach, reach}), 2);
  };

  std::vector<at::Tensor> bands;
  GridBlender blender({{2, 2}, {3, 2}}, stride, [&](const at::Tensor& t) { bands.push_back(t); });
  for (const Cut& row : window_cuts(2, height, size, overlap, stride)) {
    for (const Cut& column : window_cuts(3, width, size, overlap, stride)) {
      const std::vector<Cut> cuts = {row, column};
      blender.add(network(window_of(input, cuts)), cuts);
    }
  }
  blender.finish();
  const at::Tensor blended = at::cat(bands, 2);
  const at::Tensor whole = network(input);
  RC_ASSERT(blended.sizes().vec() == whole.sizes().vec());
  RC_ASSERT(at::allclose(blended, whole, 1e-12, 1e-12));
}

TEST(Windows, SeamsFadeButIntegersAreCut) {
  const auto joined = [](at::ScalarType type) {
    std::vector<at::Tensor> parts;
    Blender blender(0, [&](const at::Tensor& part) { parts.push_back(part); });
    blender.add(at::zeros({10}, type), 0);
    blender.add(at::full({10}, 8, type), 2);
    blender.finish();
    return at::cat(parts).to(at::kLong);
  };
  EXPECT_TRUE(
      joined(at::kFloat).equal(at::tensor({0L, 0L, 0L, 0L, 1L, 3L, 5L, 7L, 8L, 8L, 8L, 8L})));
  EXPECT_TRUE(
      joined(at::kLong).equal(at::tensor({0L, 0L, 0L, 0L, 0L, 0L, 8L, 8L, 8L, 8L, 8L, 8L})));

  Blender gapped(0, [](const at::Tensor&) {});
  gapped.add(at::zeros({4}), 0);
  EXPECT_INPUT_ERROR(gapped.add(at::zeros({4}), 5), "raise the overlap");
}

TEST(Windows, SpooledAudioHasTheBitsOfTheWholeFile) {
  const testing::TemporaryFolder folder;
  const at::Tensor noise = (at::rand({2 * 70'001}) - 0.5) * at::linspace(0, 1, 2 * 70'001);
  const auto* samples = noise.const_data_ptr<float>();
  const TaskFile file{folder / "a.wav", "a"};
  write_file(
      file.path,
      encode_wav(
          {.sample_rate = 44100, .samples = {samples, samples + noise.numel()}, .channels = 2}),
      false);
  for (const int64_t rate : {16000, 44100, 48000}) {
    for (const int64_t channels : {1, 2}) {
      InputPreparation how{.kind = StoreKind::kAudio, .sample_rate = rate, .channels = channels};
      how.options.peak = 0.9;
      const at::Tensor whole =
          load_file(file.path, how.kind, how.options, rate, {}, channels).tensor;
      const LongInput input = spool_audio(file, how, folder / "scratch");
      EXPECT_TRUE(input.read({}).equal(whole)) << rate << " Hz, " << channels << " channels";
      const std::vector<Cut> cuts = {{2, 123, 4567}};
      EXPECT_TRUE(input.read(cuts).equal(window_of(whole, cuts)));
    }
  }
  EXPECT_TRUE(fs::is_empty(folder / "scratch"));
}

TEST(Results, PartsGiveTheFileThatTheWholeGives) {
  const testing::TemporaryFolder folder;
  const auto check = [&](const std::string& kind, at::IntArrayRef shape, int64_t dim) {
    const OutputSpec spec{.kind = kind};
    const at::Tensor tensor = at::rand(shape);
    ResultFile whole("x", spec, folder / "whole", folder.path());
    whole.set({tensor, 8000});
    ResultFile parts("x", spec, folder / "parts", folder.path());
    for (const at::Tensor& part : tensor.split(4, dim)) parts.add({part, 8000}, dim);
    EXPECT_EQ(whole.write(), parts.write()) << kind;
    EXPECT_FALSE(fs::exists(folder / "parts"));
    whole.publish();
    parts.publish();
    EXPECT_EQ(read_file(folder / "whole"), read_file(folder / "parts")) << kind;
    fs::remove(folder / "parts");
  };
  check("audio", {1, 11}, 1);
  check("audio", {1, 2, 11}, 2);
  for (const int64_t dim : {2, 3}) {
    for (const char* kind : {"array", "image", "mask"}) check(kind, {1, 3, 9, 10}, dim);
  }
}

RC_GTEST_PROP(Results, NoNameLeavesItsFolder, ()) {
  const auto parts = *rc::gen::container<std::vector<std::string>>(rc::gen::element<std::string>(
      "/", ".", "..", "a", "\n", std::string(1, '\0'), std::string(200, 'x'), "é"));
  const fs::path path = safe_result_name(fmt::format("{}", fmt::join(parts, "")));
  RC_ASSERT(path.is_relative());
  RC_ASSERT(path.native().find('\0') == std::string::npos);
  for (const fs::path& part : path) {
    RC_ASSERT(!part.empty() && part.native().size() <= 240U);
    RC_ASSERT(!part.native().starts_with('.'));
  }
}

TEST(Results, OrdinaryNamesStay) {
  EXPECT_EQ(safe_result_name("cat/50% é.v2"), "cat/50% é.v2");
  EXPECT_EQ(safe_result_name("/../a"), "%2F/%2E./a");
}

TEST(Journal, VouchesOnlyForTheBytesThatItRecorded) {
  const testing::TemporaryFolder out;
  const ResultOrigin origin{1, 2};
  write_file(out / "a", "whole", false);
  Journal(out.path()).record("a", origin, checksum_of_file(out / "a"));
  append_to_file(fs::directory_iterator(out / ".lockstep")->path(), "0123 a torn line");
  const Journal journal(out.path());
  EXPECT_TRUE(journal.vouches_for("a", origin));
  EXPECT_FALSE(journal.vouches_for("a", {1, 3}));
  EXPECT_FALSE(journal.vouches_for("a", {3, 2}));
  write_file(out / "a", "wholE", false);
  EXPECT_FALSE(journal.vouches_for("a", origin));
  EXPECT_FALSE(journal.vouches_for("a"));
}

}  // namespace
}  // namespace lockstep
