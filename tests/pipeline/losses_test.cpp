// Long constants come from PyTorch 2.10 and torchaudio in float64, by the functions named.

#include <ATen/autocast_mode.h>
#include <rapidcheck.h>

#include <cmath>

#include "loss_bench.h"

namespace lockstep::loss_tests {

TEST(DirectLoss, SumsMeansOverListsAndTakesNumbers) {
  LossBench bench;
  bench.state.set("x", Values{doubles({1, 2}), Values{at::arange(5)}});
  EXPECT_DOUBLE_EQ(bench.value("type = 'direct', key = 'x'"), 1.5 + 2);
  bench.state.set("x", Value::Dict{{"a", doubles({1, 2})}, {"b", at::arange(5)}});
  EXPECT_DOUBLE_EQ(bench.value("type = 'direct', key = 'x'"), 1.5 + 2);
  bench.state.set("x", 0.25);
  EXPECT_DOUBLE_EQ(bench.value("type = 'direct', key = 'x'"), 0.25);
  for (const Value& nothing : {Value(), Value(Values{}), Value("text"), Value(at::zeros({0}))}) {
    bench.state.set("x", nothing);
    EXPECT_INPUT_ERROR(bench.value("type = 'direct', key = 'x'"), "'x' must");
  }
}

TEST(DirectLoss, WeighsEachMeanByItsCount) {
  LossBench bench;
  const std::string table = "type = 'direct', key = 'x', count = 'n'";
  bench.state.set("x", doubles({1, NAN, 5}));
  bench.state.set("n", at::tensor({3, 0, 1}));
  EXPECT_DOUBLE_EQ(bench.value(table), 2);
  bench.state.set("n", int64_t{4});
  EXPECT_INPUT_ERROR(bench.value(table), "have a count for each element");
  bench.state.set("x", doubles({NAN}));
  bench.state.set("n", int64_t{0});
  EXPECT_EQ(bench.value(table), 0);
  bench.state.set("n", -1.0);
  EXPECT_INPUT_ERROR(bench.value(table), "must be 0 or more");
}

TEST(PixelLoss, FollowsEachCriterion) {
  LossBench bench;
  bench.set(doubles({4, 1}), doubles({1, 1}));
  EXPECT_DOUBLE_EQ(bench.compared("pixel"), 1.5);
  EXPECT_DOUBLE_EQ(bench.compared("pixel", "criterion = 'l2'"), 4.5);
  EXPECT_DOUBLE_EQ(bench.compared("pixel", "criterion = 'charbonnier', charbonnier_epsilon = 4"),
                   (5.0 + 4) / 2);
}

TEST(PixelLoss, WorksInFloat32OnHalves) {
  LossBench bench;
  bench.set(at::full({4}, 300, at::kHalf), at::zeros({4}, at::kHalf));
  EXPECT_EQ(bench.compared("pixel", "criterion = 'l2'"), 90'000);
}

TEST(PixelLoss, NeverBroadcasts) {
  LossBench bench;
  bench.set(at::zeros({2, 1, 8}), at::zeros({2, 8}));
  EXPECT_INPUT_ERROR(bench.compare("pixel"), "same shape, but have [2, 1, 8] and [2, 8]");
  bench.set(Values{at::zeros({2}), at::zeros({2})}, at::zeros({2}));
  EXPECT_INPUT_ERROR(bench.compare("pixel"), "but hold 2 and 1");
}

TEST(Psnr, AveragesEachSamplesOwnRatio) {
  LossBench bench;
  bench.set(doubles({0.6, 0.4, 7, -7}, {2, 2}), doubles({0.5, 0.5, 0.99, 0.01}, {2, 2}));
  EXPECT_NEAR(bench.compared("psnr"), (20.0 + 40) / 2, 1e-9);
  bench.set(doubles({0.2}, {1, 1}), doubles({0}, {1, 1}));
  EXPECT_NEAR(bench.compared("psnr", "low = -1"), 20, 1e-9);
  bench.set(doubles({0.2}, {1, 1}), doubles({0.2}, {1, 1}));
  EXPECT_NEAR(bench.compared("psnr"), 100, 1e-9);
  EXPECT_INPUT_ERROR(bench.compare("psnr", "low = 1"), "must be above 'low'");
}

TEST(TotalVariationLoss, SumsTheAxes) {
  LossBench bench;
  const std::string table = "type = 'total_variation', key = 'x'";
  bench.state.set("x", doubles({0, 1, 3, 4, 4, 4}, {1, 1, 2, 3}));
  EXPECT_DOUBLE_EQ(bench.value(table), (8.0 / 3) + (3.0 / 4));
  EXPECT_DOUBLE_EQ(bench.value(table + ", criterion = 'l2'"), (26.0 / 3) + (5.0 / 4));
  bench.state.set("x", doubles({0, 2}, {1, 1, 1, 2}));
  EXPECT_DOUBLE_EQ(bench.value(table), 2);
  bench.state.set("x", doubles({0, 2}));
  EXPECT_INPUT_ERROR(bench.value(table), "[B, C, ...], but has [2]");
}

constexpr const char* kCrossEntropy = "type = 'cross_entropy', logits = 'x', labels = 'y'";

TEST(CrossEntropyLoss, MatchesPyTorchAndReportsAccuracy) {  // F.cross_entropy
  LossBench bench;
  const std::string table = kCrossEntropy;
  const at::Tensor logits = 3 * chirp({2, 3, 4}, 0.37);
  bench.state.set("x", logits);
  bench.state.set("y", doubles({0, 1, 2, 7, 2, 2, 7, 1}, {2, 4}).to(at::kLong));
  EXPECT_NEAR(bench.value(table + ", ignore_label = 7, label_smoothing = 0.1"), 2.7510974884, 1e-9);
  EXPECT_NEAR(bench.reports.at("accuracy"), 1.0 / 6, 1e-6);

  bench.state.set("x", Values{logits, logits});
  bench.state.set("y", chirp({2, 3, 4}, 0.11).softmax(1));
  EXPECT_NEAR(bench.value(table + ", accuracy = 'top1'"), 2 * 2.4231915764, 1e-9);
  EXPECT_NEAR(bench.reports.at("top1"), 3.0 / 8, 1e-6);
}

TEST(CrossEntropyLoss, ChecksItsLabels) {
  LossBench bench;
  const std::string table = kCrossEntropy;
  bench.state.set("x", at::zeros({2, 3}));
  bench.state.set("y", at::full({2}, 3, at::kLong));
  EXPECT_INPUT_ERROR(bench.value(table), "the label 3, but 'x' scores only classes 0 to 2");
  EXPECT_EQ(bench.value(table + ", ignore_label = 3"), 0);
  bench.state.set("y", at::zeros({2}));
  EXPECT_INPUT_ERROR(bench.value(table), "must be int64 [2]");
}

// The meta device holds no values, so whatever reads one fails.
TEST(CrossEntropyLoss, ReadsNoLabelFromADevice) {
  const auto loss = read_loss(kCrossEntropy);
  State state;
  state.set("x", at::empty({2, 3}, at::kMeta));
  state.set("y", at::empty({2}, at::device(at::kMeta).dtype(at::kLong)));
  const std::vector<std::string> items = {"y: a.npy", "y: b.npy"};
  Context context{.samples = 2, .items = items};
  std::string refusal;
  context.report = [](const std::string& /*name*/, const Term& /*term*/) {};
  context.refuse_if = [&](const at::Tensor& /*wrong*/, const std::string& why) { refusal = why; };
  EXPECT_TRUE(loss->compute(state, context).at(0).count.on_device.is_meta());
  EXPECT_THAT(refusal, ::testing::HasSubstr("y: a.npy, y: b.npy"));

  state.set_host_copy("y", at::tensor({-100, 2}, at::kLong), "y");
  EXPECT_EQ(loss->compute(state, context).at(0).count.known, 1);
  state.set_host_copy("y", at::tensor({0, -1}, at::kLong), "y");
  EXPECT_INPUT_ERROR(loss->compute(state, context), "the label -1 (for y: b.npy)");
}

TEST(FeatureLoss, WeighsTheChosenMapsAndLeavesRealAlone) {
  LossBench bench;
  const at::Tensor fake = doubles({1, 3}).requires_grad_();
  const at::Tensor real = doubles({0, 1}).requires_grad_();
  bench.set(fake, real);
  bench.state.set("gain", 10.0);
  bench.network = [](const Values& in) {
    const at::Tensor& x = in.at(0).tensor();
    return Values{x * 1000, Values{x * in.at(1).number(), x.square()}};
  };
  const std::string call = "network = 'net', method = 'taps', conditions = 'gain', ";
  const at::Tensor loss = bench.compare("feature", call + "results = 1, map_weights = [1, 2]");
  EXPECT_DOUBLE_EQ(loss.item<double>(), 15 + (2 * 4.5));
  loss.backward();
  EXPECT_TRUE(fake.grad().allclose(doubles({5 + 2, 5 + 6})));
  EXPECT_FALSE(real.grad().defined());

  EXPECT_INPUT_ERROR(bench.compare("feature", call + "results = 2"), "asks for 2");
  EXPECT_INPUT_ERROR(bench.compare("feature", call + "map_weights = [1]"), "each of the 3 maps");
  EXPECT_INPUT_ERROR(bench.compare("feature", "results = 0"), "add 'network'");
}

TEST(FeatureLoss, MatchesNestedListsOfMapsInTheState) {
  LossBench bench;
  const at::Tensor real = doubles({0, 0}).requires_grad_();
  bench.set(Values{Values{doubles({1, 1}), doubles({2, 2})}, Values{doubles({0, 8})}},
            Values{Values{real, real}, Values{real}});
  EXPECT_DOUBLE_EQ(bench.compared("feature_matching"), 1 + 2 + 4);
  EXPECT_FALSE(bench.compare("feature_matching").requires_grad());
}

TEST(GramLoss, ComparesMapsOfDifferentSizes) {
  LossBench bench;
  // [[5, 11], [11, 25]] / 4 against [[1, 0], [0, 0]] / 2.
  bench.set(doubles({1, 2, 3, 4}, {1, 2, 1, 2}), doubles({1, 0}, {1, 2, 1, 1}));
  EXPECT_DOUBLE_EQ(bench.compared("gram"), (9.0 + 121 + 121 + 625) / 16 / 4);
}

TEST(GramLoss, IgnoresWhereFeaturesAre) {
  EXPECT_TRUE(rc::check([] {
    const auto pixels = *rc::gen::inRange<int64_t>(1, 30);
    const at::Tensor maps = chirp({2, 3, pixels}, 0.3);
    LossBench bench;
    bench.set(maps.roll(*rc::gen::inRange<int64_t>(0, 30), 2).repeat({1, 1, 2}), maps);
    RC_ASSERT(bench.compared("gram") < 1e-25);
  }));
}

TEST(GramLoss, StaysInFloat32UnderAutocast) {
  LossBench bench;
  bench.set(chirp({1, 3, 50}, 0.3).to(at::kFloat), at::zeros({1, 3, 50}));
  const double plain = bench.compared("gram");
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const double mixed = bench.compared("gram");
  at::autocast::set_autocast_enabled(at::kCPU, false);
  EXPECT_EQ(mixed, plain);
}

TEST(SpectralLosses, MatchPyTorch) {  // torch.stft; torchaudio's MelSpectrogram, Slaney's in both.
  LossBench bench;
  bench.set(0.5 * chirp({2, 1, 3000}, 0.001), 0.3 * chirp({2, 1, 3000}, 0.0007));
  EXPECT_NEAR(bench.compared("multi_resolution_stft", "magnitude_weight = 0"), 1.7154771180, 1e-8);
  EXPECT_NEAR(bench.compared("multi_resolution_stft"), 1.7154771180 + 3.6792614646, 1e-8);
  EXPECT_NEAR(bench.compared("mel"), 3.9189547674, 1e-6);
  EXPECT_NEAR(bench.compared("mel", "criterion = 'l2'"), 30.3094807023, 1e-5);
}

TEST(SpectralLosses, HaveFiniteGradientsOnSilenceAndOnAPerfectMatch) {
  const at::Tensor sound = chirp({1, 1, 2048}, 0.001).to(at::kFloat);
  for (const char* type : {"mel", "multi_resolution_stft"}) {
    for (const auto& [made, wanted] : {std::pair{0, 0}, {0, 1}, {1, 0}, {1, 1}}) {
      LossBench bench;
      const at::Tensor fake = (sound * made).requires_grad_();
      bench.set(fake, sound * wanted);
      const at::Tensor loss = bench.compare(type);
      loss.backward();
      EXPECT_EQ(loss.item<double>() == 0, made == wanted) << type;
      EXPECT_TRUE(fake.grad().isfinite().all().item<bool>()) << type;
      EXPECT_EQ(fake.grad().any().item<bool>(), made > wanted) << type;
    }
  }
}

TEST(SpectralLosses, RefuseWrongSettings) {
  LossBench bench;
  bench.set(at::zeros({1, 1, 100}), at::zeros({1, 1, 100}));
  EXPECT_INPUT_ERROR(bench.compare("multi_resolution_stft"), "too short");
  EXPECT_INPUT_ERROR(bench.compare("multi_resolution_stft", "hop_lengths = 1"), "have 3, 1 and 3");
  EXPECT_INPUT_ERROR(bench.compare("multi_resolution_stft", "win_lengths = [2, 2, 513]"),
                     "must fit its FFT of 512");
  bench.state.set("real", at::zeros({1, 1, 100}), 16000);
  EXPECT_INPUT_ERROR(bench.compare("mel"), "16000 Hz");
}

}  // namespace lockstep::loss_tests
