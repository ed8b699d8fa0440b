// Injectors of shapes, pictures and audio: mostly cases that DL-Art-School gets wrong in silence.

#include <rapidcheck.h>

#include "media/array.h"
#include "pipeline/injector_rig.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

std::string shape_after(const std::string& options, at::IntArrayRef shape) {
  return format_shape(inject_one(options, numbered(shape)).sizes());
}

State audio_at(int64_t rate, const at::Tensor& audio) {
  State state;
  state.set("x", audio, rate);
  return state;
}

TEST(InjectorOptions, MissingAndUnknownKeysAreErrors) {
  EXPECT_INPUT_ERROR(injector("type = 'pad', in = 'x', out = 'y'"), "'multiple' is missing");
  EXPECT_INPUT_ERROR(injector("type = 'gray', in = 'x', out = 'y'"), "did you mean 'grey'");
  EXPECT_INPUT_ERROR(injector("type = 'constant', like = 'x', out = 'y', constant_type = 'zeros'"),
                     "unknown key 'constant_type'");
}

TEST(DirectInjector, PassesAnyValueAndItsRate) {
  const std::string table = "type = 'direct', in = 'x', out = 'y'";
  EXPECT_EQ(inject(table, state_holding({{"x", Values{1.5, true}}})).at("y").describe(),
            "(1.5, true)");
  EXPECT_EQ(inject(table, audio_at(8000, numbered({1, 4}))).sample_rate("y"), 8000);
}

TEST(PadInjector, AddsNothingToAnAlignedLength) {
  EXPECT_EQ(shape_after("type = 'pad', multiple = 4", {1, 7}), "[1, 8]");
  EXPECT_EQ(shape_after("type = 'pad', multiple = 4", {1, 8}), "[1, 8]");
  EXPECT_EQ(shape_after("type = 'pad', multiple = 4", {1, 9}), "[1, 12]");
  EXPECT_INPUT_ERROR(shape_after("type = 'pad', multiple = 0", {1, 9}), "at least 1");
  const State padded =
      inject("type = 'pad', in = 'x', out = 'y', multiple = 4", audio_at(8000, numbered({1, 7})));
  EXPECT_EQ(padded.sample_rate("y"), 8000);
}

TEST(SqueezeInjector, RefusesADimensionThatIsNotOne) {
  EXPECT_INPUT_ERROR(shape_after("type = 'squeeze', dim = 1", {1, 2}), "of size 1 in dimension 1");
  EXPECT_INPUT_ERROR(shape_after("type = 'squeeze', dim = 2", {1, 2}), "has no dimension 2");
}

TEST(BatchRotate, RefusesALoneSample) {
  EXPECT_INPUT_ERROR(shape_after("type = 'batch_rotate'", {1, 2}), "at least 2 samples");
}

TEST(Concatenate, ChecksKeysShapesAndRates) {
  EXPECT_INPUT_ERROR(injector("type = 'concatenate', in = 'ab', out = 'y', dim = 1"),
                     "two or more keys");
  const std::string table = "type = 'concatenate', in = ['x', 'z'], out = 'y', dim = 1";
  State state = audio_at(8000, numbered({2, 3}));
  state.set("z", numbered({3, 3}));
  EXPECT_INPUT_ERROR(inject(table, state), "outside dimension 1");
  state.set("z", numbered({2, 5}));
  EXPECT_EQ(inject(table, state).sample_rate("y"), 8000);
  state.set("z", numbered({2, 5}), 16000);
  EXPECT_INPUT_ERROR(inject(table, state), "16000 Hz");
}

TEST(IndicesExtractor, TakesAnyDimensionAndChecksTheCount) {
  const State x = state_holding({{"x", numbered({3, 4, 2})}});
  const std::string options = "type = 'indices_extractor', in = 'x', ";
  EXPECT_TRUE(inject(options + "out = ['a', 'b'], dim = -1", x)
                  .tensor("b")
                  .equal(x.tensor("x").select(2, 1)));
  EXPECT_INPUT_ERROR(inject(options + "out = ['a', 'b']", x), "of size 2 in dimension 1");
  EXPECT_INPUT_ERROR(inject(options + "out = 'abcd'", x), "of size 1 in dimension 1");
  EXPECT_INPUT_ERROR(inject(options + "out = ['a', 'a']", x), "names the key 'a' twice");
}

const std::string kRecompose =
    "type = 'recompose_dimension', in = 'y', out = 'z', reverse_shape = 'y_reverse_shape', "
    "reverse_permute = 'y_reverse_permute'";

State decomposed(const at::Tensor& x, const std::string& options) {
  return inject("type = 'decompose_dimension', in = 'x', out = 'y', " + options,
                state_holding({{"x", x}}));
}

TEST(DecomposeDimension, RecomposeUndoesItForAnyDimensionOfEitherSign) {
  EXPECT_TRUE(rc::check([] {
    const auto rank = *rc::gen::inRange<int64_t>(2, 6);
    const at::Tensor x =
        numbered(*rc::gen::container<std::vector<int64_t>>(rank, rc::gen::inRange<int64_t>(1, 5)));
    const auto dim = *rc::gen::inRange<int64_t>(1, rank) - (*rc::gen::arbitrary<bool>() ? rank : 0);
    const State state = decomposed(x, fmt::format("dim = {}", dim));
    RC_ASSERT(state.tensor("y").narrow(0, -x.size(0), x.size(0)).equal(x.select(dim, -1)));
    RC_ASSERT(inject(kRecompose, state).tensor("z").equal(x));
  }));
}

TEST(DecomposeDimension, RefusesTheBatchAndOffersNoInverseOfACutoff) {
  const at::Tensor x = numbered({2, 3, 4});
  EXPECT_INPUT_ERROR(decomposed(x, "dim = 0"), "the batch itself");
  EXPECT_INPUT_ERROR(decomposed(x, "dim = -3"), "the batch itself");
  const State cut = decomposed(x, "dim = 1, cutoff_dim = 3");
  EXPECT_THAT(elements(cut.tensor("y").select(1, 0)), ElementsAre(0, 12, 4));
  EXPECT_INPUT_ERROR(inject(kRecompose, cut), "no key 'y_reverse_shape'");
}

TEST(RecomposeDimension, FollowsANetworkThatChangesTheShape) {
  const at::Tensor x = numbered({2, 3, 4, 5});
  State state = decomposed(x, "dim = 1");
  const at::Tensor rows = state.tensor("y");
  state.set("y", rows.transpose(1, 2));
  EXPECT_TRUE(inject(kRecompose, state).tensor("z").equal(x.transpose(2, 3)));
  state.set("y", rows.sum({1, 2}));
  EXPECT_TRUE(inject(kRecompose, state).tensor("z").equal(x.sum({2, 3})));
  state.set("y", rows.narrow(0, 0, 4));
  EXPECT_INPUT_ERROR(inject(kRecompose, state), "3 x 2 rows");
}

TEST(ConstantInjector, HoldsAnyValueInTheTypeOfItsModel) {
  const State x = state_holding({{"x", at::ones({2}, at::kLong)}});
  const std::string options = "type = 'constant', like = 'x', out = 'y', value = ";
  EXPECT_TRUE(inject(options + "7", x).tensor("y").equal(at::full({2}, 7, at::kLong)));
  EXPECT_INPUT_ERROR(inject(options + "0.5", x), "to hold 0.5");
}

TEST(GreyInjector, KeepsRankAndChannels) {
  EXPECT_EQ(shape_after("type = 'grey'", {2, 3, 8}), "[2, 3, 8]");
  EXPECT_THAT(elements(inject_one("type = 'grey'", numbered({1, 2, 1, 1}))), ElementsAre(0.5, 0.5));
  const at::Tensor luma = inject_one("type = 'grey', luma = true", at::eye(3, at::kDouble));
  EXPECT_THAT(elements(luma.select(1, 2)), ElementsAre(0.299, 0.587, 0.114));
  EXPECT_INPUT_ERROR(shape_after("type = 'grey', luma = true", {1, 4, 2}), "RGB");
}

TEST(InterpolateInjector, ChecksItsOptionsWhenRead) {
  const std::string options = "type = 'interpolate', in = 'x', out = 'y', ";
  EXPECT_INPUT_ERROR(injector(options + "mode = 'area', size = 2, scale_factor = 2"),
                     "exactly one");
  EXPECT_INPUT_ERROR(injector(options + "mode = 'area'"), "exactly one");
  EXPECT_INPUT_ERROR(injector(options + "size = 2"), "'mode' is missing");
  EXPECT_INPUT_ERROR(injector(options + "size = 2, mode = 'area', antialias = true"), "bilinear");
}

TEST(InterpolateInjector, TakesListsAndOneToThreeDimensions) {
  const std::string options = "type = 'interpolate', ";
  for (const std::string mode : {"'nearest'", "'nearest-exact'", "'area'"}) {
    const std::string halve = options + "scale_factor = 0.5, mode = " + mode;
    EXPECT_EQ(shape_after(halve, {1, 2, 5}), "[1, 2, 2]");
    EXPECT_EQ(shape_after(halve, {1, 2, 5, 6}), "[1, 2, 2, 3]");
    EXPECT_EQ(shape_after(halve, {1, 2, 5, 6, 8}), "[1, 2, 2, 3, 4]");
    EXPECT_INPUT_ERROR(shape_after(halve, {1, 2, 1}), "large enough to scale by 0.5");
  }
  EXPECT_THAT(elements(inject_one(options + "size = 4, mode = 'linear'", numbered({1, 1, 2}))),
              ElementsAre(0, 0.25, 0.75, 1));
  EXPECT_EQ(shape_after(options + "size = [2, 3, 4], mode = 'trilinear'", {1, 1, 5, 5, 5}),
            "[1, 1, 2, 3, 4]");
  EXPECT_INPUT_ERROR(shape_after(options + "size = 2, mode = 'bicubic'", {1, 1, 5}),
                     "4 dimensions");
  EXPECT_INPUT_ERROR(shape_after(options + "size = [2, 2], mode = 'area'", {1, 1, 5}), "2 listed");
}

TEST(InterpolateInjector, AntialiasesOnRequest) {
  const at::Tensor stripes = numbered({1, 1, 1, 30}).remainder(2).expand({1, 1, 30, 30});
  const auto ripple = [&](const std::string& antialias) {
    const std::string options = "type = 'interpolate', size = 6, mode = 'bicubic', antialias = ";
    return (inject_one(options + antialias, stripes) - 0.5).abs().max().item<double>();
  };
  EXPECT_GT(ripple("false"), 0.45);
  EXPECT_LT(ripple("true"), 0.05);
}

TEST(ImagePatch, KeepsEveryChannelAndRefusesAPatchThatDoesNotFit) {
  EXPECT_EQ(shape_after("type = 'image_patch', patch_size = 2", {1, 5, 3, 4}), "[1, 5, 2, 2]");
  EXPECT_INPUT_ERROR(shape_after("type = 'image_patch', patch_size = 4", {1, 5, 3, 4}),
                     "at least patch_size (4)");
  const at::Tensor whole = inject_one("type = 'image_patch', patch_size = 2, resize = 6",
                                      numbered({1, 1, 3, 3}), {.training = false});
  EXPECT_TRUE(whole.equal(numbered({1, 1, 3, 3}).repeat_interleave(2, 2).repeat_interleave(2, 3)));
}

TEST(SrDiffs, ChecksShapesAndOptions) {
  const std::string options = "type = 'sr_diffs', lq = 'a', hq = 'b', out = 'y', mode = ";
  const State pair = state_holding({{"a", numbered({1, 3, 1, 1})}, {"b", numbered({1, 3, 4, 4})}});
  EXPECT_INPUT_ERROR(inject(options + "'recombine'", pair), "'b' must be like 'a'");
  EXPECT_INPUT_ERROR(injector(options + "'produce_diff'"), "diff: must name a key");
  EXPECT_INPUT_ERROR(injector(options + "'recombine', diff = 'd'"), "means nothing");
  EXPECT_INPUT_ERROR(injector(options + "'recombine', in = 'a'"), "unknown key 'in'");
}

TEST(NormalizeInjector, TakesAValueForEachChannelButNeverDividesByZero) {
  const std::string values = "normalize', shift = [1, 2], scale = [2, -4]";
  const at::Tensor x = numbered({1, 2, 2});
  const at::Tensor y = inject_one("type = '" + values, x);
  EXPECT_THAT(elements(y), ElementsAre(-0.5, 0, 0, -0.25));
  EXPECT_TRUE(inject_one("type = 'de" + values, y).equal(x));
  EXPECT_INPUT_ERROR(shape_after("type = '" + values, {1, 3, 2}), "[B, 2, ...]");
  EXPECT_INPUT_ERROR(inject_one("type = 'normalize', scale = [1, 0]", x), "never be 0");
  EXPECT_INPUT_ERROR(inject_one("type = 'normalize', scale = {type = 'linear_decay', "
                                "initial_weight = 1, lower_bound = -1, steps = 3}",
                                x),
                     "never be 0");
}

TEST(FrequencyBinNormalize, StandardisesWithMeasuredStatisticsThatItsInverseBorrows) {
  const auto forward = injector("type = 'frequency_bin_normalize', in = 'x', out = 'y'");
  const auto inverse =
      injector("type = 'frequency_bin_denormalize', in = 'y', out = 'z', stats_of = 'y'");
  EXPECT_TRUE(forward->needs_statistics());
  EXPECT_FALSE(inverse->needs_statistics());
  const at::Tensor x = golden_tensor("x", {6, 3, 50}, -5, 2).to(at::kDouble);
  x.select(1, 2).fill_(-11.5);
  State state = state_holding({{"x", x}});
  EXPECT_INPUT_ERROR(forward->run(state, {}), "no statistics were measured for 'y'");

  const std::map<std::string, at::Tensor> totals = {
      {"y", forward->measure(state_holding({{"x", x.narrow(0, 0, 2)}})) +
                forward->measure(state_holding({{"x", x.narrow(0, 2, 4)}}))}};
  for (const auto& each : {forward, inverse}) {
    each->set_statistics([&](const std::string& name) { return totals.at(name); });
    each->run(state, {});
  }
  const at::Tensor y = state.tensor("y");
  EXPECT_LT(y.mean(2).mean(0).abs().max().item<double>(), 1e-12);
  EXPECT_TRUE(y.square().mean(2).mean(0).allclose(at::tensor({1.0, 1.0, 0.0}, at::kDouble)));
  EXPECT_TRUE(state.tensor("z").allclose(x));
  state.set("x", numbered({1, 4, 2}));
  EXPECT_INPUT_ERROR(forward->run(state, {}), "[B, 3, frames]");
  EXPECT_INPUT_ERROR(injector("type = 'frequency_bin_denormalize', in = 'y', out = 'z'"),
                     "needs stats_of or stats_file");
}

TEST(FrequencyBinNormalize, AFileOfStatisticsBecomesPartOfTheRecipe) {
  const TemporaryFolder folder;
  const std::vector<double> numbers = {1, 2, 0.5, 4};
  const std::string bytes(reinterpret_cast<const char*>(numbers.data()), 4 * sizeof(double));
  write_file(folder / "stats.npy", encode_npy({ElementType::kFloat64, {2, 2}, bytes}));
  Node table =
      parse_toml("type = 'frequency_bin_normalize'\nin = 'x'\nout = 'y'\nstats_file = 'stats.npy'",
                 "recipe", folder.path());
  Problems problems;
  EXPECT_FALSE(Injector::registry().read(table, {problems, ""})->needs_statistics());
  problems.throw_if_any();

  fs::remove(folder / "stats.npy");
  State state = state_holding({{"x", numbered({1, 2, 1})}});
  from_toml<std::shared_ptr<Injector>>(to_toml(table))->run(state, {});
  EXPECT_THAT(elements(state.tensor("y")), ElementsAre(-2, -0.25));
}

TEST(FrequencyBinNormalize, RefusesBadStatistics) {
  const std::string options =
      "type = 'frequency_bin_normalize', in = 'x', out = 'y', stats_file = ";
  EXPECT_INPUT_ERROR(injector(options + "'stats.pth'"), "must be a .safetensors or .npy file");
  EXPECT_INPUT_ERROR(injector(options + "'absent.npy'"), "absent.npy");
  EXPECT_INPUT_ERROR(injector(options + "[[1, 2]]"), "a row for each of: shift, scale");
  EXPECT_INPUT_ERROR(injector(options + "[[1, 2], [1]]"), "rows of one length");
  EXPECT_INPUT_ERROR(injector(options + "[[1], [-1]]"), "no negative scale");
  const TemporaryFolder folder;
  const fs::path file = folder / "s.safetensors";
  write_safetensors(file, {{"shift", at::zeros({2}) / 0}, {"scale", at::ones({2})}});
  EXPECT_INPUT_ERROR(injector(options + "'" + file.string() + "'"), "NaN");
}

TEST(MelInjector, ChecksAndReportsTheRate) {
  const std::string table = "type = 'mel_spectrogram', in = 'x', out = 'y', sampling_rate = 16000";
  EXPECT_EQ(injector(table)->sample_rate(), 16000);
  EXPECT_EQ(inject(table, audio_at(16000, at::zeros({1, 600}))).sample_rate("y"), std::nullopt);
  EXPECT_INPUT_ERROR(inject(table, audio_at(22050, at::zeros({1, 600}))),
                     "'x' is audio of 22050 Hz, but the mel settings are for 16000 Hz");
}

TEST(MelInjector, TakesLoudAudioButNamesStereoAndShortClips) {
  const std::string options = "type = 'mel_spectrogram'";
  EXPECT_TRUE(inject_one(options, numbered({2, 513})).isfinite().all().item<bool>());
  EXPECT_INPUT_ERROR(shape_after(options, {2, 512}), "needs at least 513 samples");
  EXPECT_INPUT_ERROR(shape_after(options, {1, 2, 600}), "mono audio");
  EXPECT_EQ(shape_after("type = 'for_each', injector = {" + options + "}", {1, 2, 600}),
            "[1, 2, 80, 3]");
}

TEST(MelInjector, BothNamesAreOneInjectorWithTwoPresets) {
  const at::Tensor x = golden_tensor("x", {1, 2000});
  const at::Tensor theirs = inject_one("type = 'torch_mel_spectrogram'", x);
  EXPECT_FALSE(inject_one("type = 'mel_spectrogram'", x).allclose(theirs, 0.1));
  EXPECT_TRUE(
      inject_one("type = 'mel_spectrogram', power = 2, mel_scale = 'htk'", x).equal(theirs));
}

TEST(MelInjector, RefusesNormsThatFlipOrExplode) {
  const std::string options =
      "type = 'torch_mel_spectrogram', in = 'x', out = 'y', n_mel_channels = 2, mel_norm_file = ";
  EXPECT_INPUT_ERROR(injector(options + "[1, -4.5]"), "band 1 has -4.5");
  EXPECT_INPUT_ERROR(injector(options + "[0, 1]"), "band 0 has 0");
  EXPECT_INPUT_ERROR(injector(options + "[1, 2, 3]"), "must hold 2 numbers");
}

TEST(AudioResample, ChecksTheRateAndPassesOnRateAndLengths) {
  const std::string options =
      "type = 'audio_resample', in = 'x', out = 'y', output_sample_rate = 16000, "
      "input_sample_rate = ";
  State clips = audio_at(24000, numbered({2, 1, 100}));
  clips.set("x_length", at::tensor({100, 31}, at::kLong));
  const State state = inject(options + "24000", clips);
  EXPECT_EQ(state.sample_rate("y"), 16000);
  EXPECT_THAT(elements(state.tensor("y_length")), ElementsAre(67, 21));
  EXPECT_INPUT_ERROR(inject(options + "22050", clips), "'x' is audio of 24000 Hz");
  EXPECT_INPUT_ERROR(injector(options + "'22050'"), "without quotes");
  EXPECT_INPUT_ERROR(injector(options + "0"), "at least 1");
  EXPECT_INPUT_ERROR(injector(options + "22050.5"), "a whole number");
}

}  // namespace
}  // namespace lockstep::testing
