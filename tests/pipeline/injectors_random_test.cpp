// The distribution of each random injector. Keys are fixed, so no test here can fail by chance.

#include "pipeline/injector_rig.h"

namespace lockstep::testing {
namespace {

// Pearson's test, at five standard deviations: `draws` take each of 0..count-1 equally often.
void expect_uniform_choice(const at::Tensor& draws, int64_t count) {
  ASSERT_EQ(draws.min().item<double>(), 0);
  ASSERT_EQ(draws.max().item<double>(), count - 1);
  const at::Tensor seen = at::bincount(draws.flatten().to(at::kLong)).to(at::kDouble);
  const auto statistic = ((seen - seen.mean()).square() / seen.mean()).sum().item<double>();
  EXPECT_LT(statistic, (count - 1) + (5 * std::sqrt(2.0 * (count - 1))));
}

void expect_unit_uniform(const at::Tensor& draws) {
  expect_uniform_choice((draws.to(at::kDouble) * 20).floor(), 20);
}

void expect_standard_normal(const at::Tensor& draws) {
  expect_unit_uniform(at::special_ndtr(draws.to(at::kDouble)));
}

void expect_uncorrelated(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor matrix = at::stack({a.flatten(), b.flatten()}).corrcoef();
  EXPECT_LT(std::abs(matrix[0][1].item<double>()), 5 / std::sqrt(a.numel()));
}

// Many copies of one numbered picture.
at::Tensor numbered_copies(int64_t samples, int64_t height, int64_t width) {
  return numbered({1, 1, height, width}).expand({samples, 1, height, width});
}

TEST(AddNoise, IsNormalAndIndependentOfItsNeighbours) {
  const at::Tensor noise =
      (inject_one("type = 'add_noise', scale = 3", at::ones({2, 9000})) - 1) / 3;
  expect_standard_normal(noise);
  expect_uncorrelated(noise[0], noise[1]);
  expect_uncorrelated(noise[0].square(), noise[1].square());
  expect_standard_normal(inject_one("type = 'add_noise'", at::zeros({9000})));
}

TEST(AddNoise, UniformStaysBelowItsScaleInEveryType) {
  const std::string options = "type = 'add_noise', mode = 'uniform', scale = 0.25";
  expect_unit_uniform(inject_one(options, at::zeros({20000})) * 4);
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16, at::kDouble}) {
    const at::Tensor noisy = inject_one(options, at::zeros({20000}, type));
    EXPECT_EQ(noisy.scalar_type(), type);
    EXPECT_LT(noisy.max().item<double>(), 0.25);
  }
}

TEST(AddNoise, ScaleIsAKeyOrASchedule) {
  const at::Tensor x = at::zeros({2, 2});
  const at::Tensor unit = inject_one("type = 'add_noise'", x);
  const auto scaled = [&](const Value& scale) {
    return inject("type = 'add_noise', in = 'x', out = 'y', scale = 's'",
                  state_holding({{"x", x}, {"s", scale}}))
        .tensor("y");
  };
  EXPECT_TRUE(scaled(2.0).equal(unit * 2));
  EXPECT_TRUE(scaled(at::tensor({0.0, 4.0})).equal(at::stack({x[0], unit[1] * 4})));
  EXPECT_INPUT_ERROR(scaled(at::ones({3})), "scale must be a number, or a tensor");
  const std::string ramp =
      "type = 'add_noise', scale = {type = 'linear_decay', initial_weight = 1, lower_bound = 0, "
      "steps = 4}";
  EXPECT_TRUE(inject_one(ramp, x, {.step = 2}).equal(unit / 2));
}

TEST(AddNoise, RefusesABadModeWhenRead) {
  EXPECT_INPUT_ERROR(injector("type = 'add_noise', in = 'x', out = 'y', mode = 'gauss'"),
                     "mode: must be one of");
}

TEST(NoiseInjector, IsNormalFloat32ForEachSample) {
  const at::Tensor noise =
      inject_one("type = 'noise', shape = [30, 100]", at::zeros({4}, at::kLong));
  EXPECT_EQ(Value(noise).describe(), "float32 [4, 30, 100]");
  expect_standard_normal(noise);
  expect_uncorrelated(noise[0], noise[1]);
  const State alone = inject("type = 'noise', out = 'y', shape = 2", {}, {.samples = 5});
  EXPECT_EQ(alone.at("y").describe(), "float32 [5, 2]");
}

TEST(StyleNoise, AlwaysGivesTwoLatentsAndTossesACoinForEachSample) {
  const auto latents = [](const std::string& probability) {
    return inject("type = 'stylegan2_noise', out = 'z', latent_dim = 3" + probability, {},
                  {.samples = 4000})
        .at("z")
        .tensors();
  };
  const std::vector<at::Tensor> usual = latents("");
  ASSERT_EQ(usual.size(), 2);
  expect_standard_normal(usual[0]);
  expect_standard_normal(usual[1]);
  const at::Tensor mixed = (usual[0] != usual[1]).any(1);
  EXPECT_NEAR(mixed.to(at::kDouble).mean().item<double>(), 0.9, 5 * std::sqrt(0.09 / 4000));
  expect_uncorrelated(usual[0].index({mixed}), usual[1].index({mixed}));
  const std::vector<at::Tensor> never = latents(", mix_probability = 0");
  EXPECT_TRUE(never.at(0).equal(never.at(1)));
  EXPECT_INPUT_ERROR(latents(", mix_probability = 1.5"), "must lie from 0 to 1");
}

TEST(MixAndLabel, LabelsAreUniformAndTrueAtAnyRank) {
  const std::string table =
      "type = 'mix_and_label', in = ['a', 'b', 'c'], out = 'y', out_labels = 'l'";
  for (const auto& shape : std::vector<std::vector<int64_t>>{{3000}, {3000, 2}, {3000, 1, 2, 2}}) {
    const at::Tensor a = numbered(shape) * 3;
    const State state = inject(table, state_holding({{"a", a}, {"b", a + 1}, {"c", a + 2}}));
    const at::Tensor labels = state.tensor("l");
    EXPECT_EQ(Value(labels).describe(), "int64 [3000]");
    expect_uniform_choice(labels, 3);
    EXPECT_TRUE(
        ((state.tensor("y") - a).view({3000, -1}) == labels.unsqueeze(1)).all().item<bool>());
  }
  const at::Tensor two = numbered({2});
  EXPECT_INPUT_ERROR(inject(table, state_holding({{"a", two}, {"b", two}, {"c", numbered({3})}})),
                     "'c' must be like 'a'");
}

TEST(MarginRemoval, EveryShiftUpToTheMarginIsEquallyLikely) {
  const at::Tensor y = inject_one("type = 'margin_removal', margin = 2, random_shift_max = 2",
                                  numbered_copies(3000, 7, 10));
  ASSERT_EQ(format_shape(y.sizes()), "[3000, 1, 3, 6]");
  const at::Tensor corner = y.flatten(1).select(1, 0);
  expect_uniform_choice(corner.div(10, "floor") * 5 + corner.remainder(10), 25);
  const at::Tensor window = numbered_copies(3000, 7, 10).narrow(2, 0, 3).narrow(3, 0, 6);
  EXPECT_TRUE((y - corner.view({-1, 1, 1, 1})).equal(window));
}

TEST(MarginRemoval, NeverGivesAnEmptyPicture) {
  const at::Tensor x = numbered({1, 1, 4, 5});
  EXPECT_TRUE(inject_one("type = 'margin_removal', margin = 0", x).equal(x));
  EXPECT_INPUT_ERROR(inject_one("type = 'margin_removal', margin = 2", x), "two margins of 2");
  EXPECT_INPUT_ERROR(inject_one("type = 'margin_removal', margin = 1, random_shift_max = 2", x),
                     "must be at most margin (1)");
}

TEST(RandomShift, MovesEachSampleUniformlyOnBothAxes) {
  const at::Tensor y =
      inject_one("type = 'random_shift', max_shift = 2", numbered_copies(3000, 5, 5));
  expect_uniform_choice(y.flatten(1).select(1, 12), 25);
}

TEST(RandomShift, FillsAsAsked) {
  using Rows = std::vector<std::vector<double>>;
  const auto outcomes = [](const std::string& fill) {
    const at::Tensor y = inject_one("type = 'random_shift', max_shift = 1, fill = '" + fill + "'",
                                    (numbered({1, 1, 4}) + 1).expand({60, 1, 4}));
    Rows rows;
    for (const at::Tensor& row : std::get<0>(at::unique_dim(y, 0)).unbind()) {
      rows.push_back(elements(row));
    }
    return rows;
  };
  EXPECT_EQ(outcomes("zero"), (Rows{{0, 1, 2, 3}, {1, 2, 3, 4}, {2, 3, 4, 0}}));
  EXPECT_EQ(outcomes("reflect"), (Rows{{1, 2, 3, 4}, {2, 1, 2, 3}, {2, 3, 4, 3}}));
  EXPECT_EQ(outcomes("wrap"), (Rows{{1, 2, 3, 4}, {2, 3, 4, 1}, {4, 1, 2, 3}}));
}

TEST(RandomCrop, SidesAreUniformFromNativeToWholeAndPlacesUniform) {
  // Nearest resizing of a side s to 2 reads columns 0 and s/2, and "area" averages all of them.
  const at::Tensor x = numbered_copies(3000, 6, 8);
  const at::Tensor corner =
      inject_one("type = 'random_crop', dim_out = 2, mode = 'nearest'", x).flatten(1).select(1, 0);
  const at::Tensor mean =
      inject_one("type = 'random_crop', dim_out = 2, mode = 'area'", x).flatten(1).mean(1);
  const at::Tensor side = ((mean - corner) * 2 / 9).round() + 1;
  expect_uniform_choice(side - 2, 5);
  const at::Tensor of_three = corner.index({side == 3});
  expect_uniform_choice(of_three.div(8, "floor") * 6 + of_three.remainder(8), 24);
}

TEST(RandomCrop, AreaIsAShareOfThePicture) {
  const at::Tensor x = numbered({1, 1, 1, 200}).expand({1500, 1, 200, 200});
  const std::string options = "type = 'random_crop', dim_out = 2, mode = 'nearest', area = ";
  const at::Tensor y = inject_one(options + "[0.2, 0.8]", x).flatten(1);
  const at::Tensor side = (y.select(1, 1) - y.select(1, 0)) * 2 + 0.5;
  const at::Tensor share = (side / 200).square();
  EXPECT_NEAR(share.min().item<double>(), 0.2, 0.01);
  EXPECT_NEAR(share.max().item<double>(), 0.8, 0.01);
  expect_uniform_choice(((share - 0.2) / 0.15).floor().clamp(0, 3), 4);
  EXPECT_INPUT_ERROR(inject_one(options + "[0.8, 0.2]", x), "must be [least, most]");
}

TEST(RandomCrop, CutsAPairAlikeAndChecksSizes) {
  const at::Tensor small = numbered({16, 2, 6, 8});
  const at::Tensor large = small.repeat_interleave(2, 2).repeat_interleave(2, 3);
  const State pair = state_holding({{"lq", small}, {"hq", large}});
  const std::string options = "type = 'random_crop', out = ['a', 'b'], mode = 'nearest', ";
  const State cut = inject(options + "in = ['lq', 'hq'], dim_out = 3, dim_in = 6", pair);
  EXPECT_EQ(cut.at("b").describe(), "float64 [16, 2, 6, 6]");
  EXPECT_TRUE(cut.tensor("b").slice(2, 0, 6, 2).slice(3, 0, 6, 2).equal(cut.tensor("a")));
  EXPECT_INPUT_ERROR(inject(options + "in = ['hq', 'lq'], dim_out = 3", pair), "smallest first");
  EXPECT_INPUT_ERROR(inject(options + "in = ['lq', 'hq'], dim_out = 7", pair), "at least dim_out");
  EXPECT_INPUT_ERROR(inject(options + "in = ['lq', 'hq'], dim_out = 3, dim_in = 8", pair),
                     "dim_in (8)");
}

TEST(RandomCrop, DoesNotAliasByDefault) {
  const at::Tensor stripes = numbered({1, 1, 1, 30}).remainder(2).expand({1, 1, 30, 30});
  const at::Tensor y = inject_one("type = 'random_crop', dim_out = 6, area = [1, 1]", stripes);
  EXPECT_LT((y - 0.5).abs().max().item<double>(), 0.05);
}

TEST(RandomAudioCrop, EachClipStartsUniformlyWithinItsTrueLength) {
  const at::Tensor lengths = at::tensor({13, 30}, at::kLong).repeat({2000});
  const State state =
      inject("type = 'random_audio_crop', in = 'x', out = 'y', crop_size = 10",
             state_holding({{"x", numbered({1, 30}).expand({4000, 30})}, {"x_length", lengths}}));
  const at::Tensor starts = state.tensor("y_start");
  expect_uniform_choice(starts.slice(0, 0, 4000, 2), 4);
  expect_uniform_choice(starts.slice(0, 1, 4000, 2), 21);
  EXPECT_TRUE(state.tensor("y").equal(starts.unsqueeze(1) + numbered({10})));
}

TEST(RandomAudioCrop, CutsAudioAndFramesAtTheSameHop) {
  const std::string options = "type = 'random_audio_crop', in = ['x', 'm'], out = ['y', 'n'], ";
  const State clips = state_holding({{"x", numbered({1, 1, 43}).expand({2000, 1, 43})},
                                     {"m", numbered({1, 1, 11}).expand({2000, 3, 11})}});
  const State state = inject(options + "crop_size = 8, hop_length = [1, 4]", clips);
  EXPECT_EQ(state.at("n").describe(), "float64 [2000, 3, 2]");
  EXPECT_TRUE(state.tensor("y").slice(2, 0, 8, 4).equal(state.tensor("n").narrow(1, 0, 1) * 4));
  expect_uniform_choice(state.tensor("y_start") / 4, 9);
  EXPECT_INPUT_ERROR(inject(options + "crop_size = 9, hop_length = [1, 4]", clips),
                     "multiple of the hop 4");
  EXPECT_INPUT_ERROR(inject(options + "crop_size = 8, hop_length = [1, 2]", clips),
                     "to match 'x' at a hop_length of 2");
}

TEST(RandomAudioCrop, ShortClipsFollowThePolicy) {
  const auto crop = [](const std::string& policy) {
    return inject(
        "type = 'random_audio_crop', in = 'x', out = 'y', crop_size = 5, lengths = 'n'" + policy,
        state_holding({{"x", numbered({2, 1, 3}) + 1}, {"n", at::tensor({2, 3}, at::kLong)}}));
  };
  EXPECT_THAT(elements(crop("").tensor("y")), ::testing::ElementsAre(1, 2, 0, 0, 0, 4, 5, 6, 0, 0));
  EXPECT_THAT(elements(crop("").tensor("y_length")), ::testing::ElementsAre(2, 3));
  EXPECT_THAT(elements(crop(", short_clips = 'repeat'").tensor("y")),
              ::testing::ElementsAre(1, 2, 1, 2, 1, 4, 5, 6, 4, 5));
  EXPECT_INPUT_ERROR(crop(", short_clips = 'error'"), "a clip of 2 samples, but crop_size is 5");
}

TEST(ForEach, EverySliceDrawsItsOwnNoise) {
  const at::Tensor noise =
      inject_one("type = 'for_each', injector = {type = 'add_noise'}", at::zeros({1, 2, 5000}))[0];
  expect_standard_normal(noise);
  expect_uncorrelated(noise[0], noise[1]);
}

TEST(StepInterleave, EveryChildDrawsItsOwnNoise) {
  const std::string child = "{type = 'noise', out = 'y', shape = 5000}";
  const std::string table =
      "type = 'step_interleave', subinjectors = [" + child + "," + child + "]";
  expect_uncorrelated(inject(table, {}, {.step = 0}).tensor("y"),
                      inject(table, {}, {.step = 1}).tensor("y"));
}

}  // namespace
}  // namespace lockstep::testing
