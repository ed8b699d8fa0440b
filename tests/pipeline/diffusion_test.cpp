#include "injector_rig.h"
#include "loss_bench.h"
#include "nn/denoising.h"

namespace lockstep::diffusion_tests {
namespace {

using testing::golden_tensor;
using testing::relative_error;
using testing::state_holding;

constexpr double kPriorDeviation = 0.5;

/// The exact denoiser of N(mean + label, kPriorDeviation^2), behind a context.
class GaussianPrior : public ::testing::Test {
 protected:
  GaussianPrior() {
    context.call = [this](const NetworkCall& call, const Values& arguments, const auto& /*named*/) {
      if (call.method == "sample_shape") return Values{int64_t{2}, int64_t{3}};
      if (call.method == "noise_levels") return Values{at::tensor({90.0, 4.0, 1.0, 0.1, 0.0})};
      return Values{spoil(denoise(arguments))};
    };
    context.report = [this](const std::string& name, const Term& term) {
      reports[name] = term.mean.item<double>();
    };
  }

  at::Tensor denoise(const Values& arguments) {
    const at::Tensor& x = arguments[0].tensor();
    const at::Tensor sigma = per_sample(arguments[1].tensor(), x);
    levels_seen.push_back(sigma.flatten()[0].item<double>());
    const at::Tensor centre =
        arguments.size() > 2 ? mean + per_sample(arguments[2].tensor(), x) : mean;
    const double variance = kPriorDeviation * kPriorDeviation;
    return centre + (x - centre) * variance / (variance + sigma.square());
  }

  State run(const std::string& table, const std::map<std::string, Value>& values = {}) const {
    return testing::inject(table, state_holding(values), context);
  }
  at::Tensor sample(int64_t count, const std::string& more) {
    context.samples = count;
    return run("type = 'heun_sampler', denoiser = 'prior', out = 'y'" + more).tensor("y");
  }
  State guide(const at::Tensor& x, const std::string& more) const {
    return run("type = 'guidance_gradient', prior = 'prior', in = 'x', out = 'g'" + more,
               {{"x", x}, {"labels", at::arange(x.size(0))}});
  }

  at::Tensor mean = golden_tensor("mean", {2, 3});
  Context context{.key = Key(1)};
  std::function<at::Tensor(at::Tensor)> spoil = std::identity();
  std::map<std::string, double> reports;
  std::vector<double> levels_seen;
};

TEST_F(GaussianPrior, MeanGuidanceGradientMatchesTheClosedForm) {
  const at::Tensor x = golden_tensor("x", {2, 2, 3}, 0, 3);
  const double low = 0.05;
  const double high = 1.55;
  const double s = kPriorDeviation;
  const double pull = 0.5 * (1 - s * (std::atan(high / s) - std::atan(low / s)) / (high - low));
  const std::string keys = ", draws = 40000, sigma_min = 0.05, sigma_span = 1.5, scale = 0.5";
  EXPECT_LT(relative_error(guide(x, keys).tensor("g"), (x - mean) * pull), 0.01);
  EXPECT_LT(relative_error(guide(x, keys + ", labels = 'labels'").tensor("g"),
                           (x - mean - at::arange(2).view({2, 1, 1})) * pull),
            0.01);
}

TEST_F(GaussianPrior, DistillationConvergesToTheMean) {
  const at::Tensor x = golden_tensor("x", {3, 2, 3}, 0, 5).requires_grad_();
  loss_tests::LossBench bench;
  for (int step = 0; step < 150; ++step) {
    context.key = Key(1).fold(step);
    bench.state = guide(x, ", draws = 128");
    const at::Tensor g = bench.state.tensor("g");
    const at::Tensor loss = bench.compute("type = 'score_distillation', in = 'x', gradient = 'g'");
    loss.backward();
    ASSERT_FALSE(g.requires_grad());
    ASSERT_TRUE(loss.allclose(g.square().sum() / 6));
    ASSERT_TRUE(x.grad().allclose(g / 3));
    x.detach().sub_(std::exchange(x.mutable_grad(), {}), 8.0 / (step + 2));
  }
  EXPECT_LT((x - mean).abs().max().item<double>(), 0.02);
}

TEST_F(GaussianPrior, DrawsAreIndependentUnlessShared) {
  const at::Tensor x = mean.expand({2, 2, 3});
  const std::string keys = ", draws = 4, sigma_min = 1, sigma_span = 0, denoised = 'd'";
  const at::Tensor independent = guide(x, keys).tensor("d");
  const at::Tensor shared = guide(x, keys + ", shared_noise = true").tensor("d");
  EXPECT_EQ(shared.sizes(), at::IntArrayRef({2, 4, 2, 3}));
  EXPECT_FALSE(independent[0][0].allclose(independent[0][1]));
  EXPECT_TRUE(shared[0][0].equal(shared[0][3]));
  EXPECT_FALSE(shared[0][0].allclose(shared[1][0]));
}

TEST_F(GaussianPrior, NonFiniteGuidanceIsZeroedAndCounted) {
  const at::Tensor x = golden_tensor("x", {1, 2, 3});
  at::Tensor terms = x - guide(x, ", draws = 4, denoised = 'd'").tensor("d")[0];
  EXPECT_EQ(reports.at("g_non_finite"), 0);
  spoil = [](at::Tensor denoised) {
    denoised[0][0][0] = std::nan("");
    denoised[3][1] = -std::numeric_limits<double>::infinity();
    return denoised;
  };
  terms[0][0][0] = 0;
  terms[3][1] = 0;
  EXPECT_LT(relative_error(guide(x, ", draws = 4").tensor("g")[0], terms.mean(0)), 1e-6);
  EXPECT_EQ(reports.at("g_non_finite"), 4);
}

TEST_F(GaussianPrior, SamplerReproducesMeanAndVariance) {
  for (const char* churn : {"", ", churn = 10", ", churn = 20, churn_min = 0.05, churn_max = 5"}) {
    const at::Tensor y =
        sample(1, std::string(", steps = 200, shape = [4000, 2, 3]") + churn)[0] - mean;
    EXPECT_LT(y.mean(0).abs().max().item<double>(), 0.03) << churn;
    EXPECT_NEAR(y.var().item<double>(), kPriorDeviation * kPriorDeviation, 0.008) << churn;
  }
}

TEST_F(GaussianPrior, ChurnRaisesTheLevelsInItsRange) {
  sample(1,
         ", steps = 3, rho = 1, sigma_max = 5, sigma_min = 1, churn = 0.75, churn_min = 2, "
         "churn_max = 4");
  EXPECT_THAT(levels_seen, ::testing::ElementsAre(5, 3, 3.75, 1, 1));
}

TEST_F(GaussianPrior, SnappingVisitsOnlyKnownLevels) {
  sample(1, ", snap = true, churn = 5");
  EXPECT_EQ(levels_seen.size(), 35);
  EXPECT_THAT(levels_seen, ::testing::Each(::testing::AnyOf(90, 4, 1, 0.1F)));
}

TEST_F(GaussianPrior, ASampleDoesNotDependOnHowManyAreDrawn) {
  const at::Tensor many = sample(5, ", churn = 5");
  EXPECT_TRUE(sample(2, ", churn = 5").equal(many.narrow(0, 0, 2)));
  EXPECT_FALSE(many[0].allclose(many[1]));
}

TEST_F(GaussianPrior, GuidanceExtrapolatesFromNoLabelToTheLabel) {
  const at::Tensor plain = sample(2, "");
  const at::Tensor shift = sample(2, ", labels = 1") - plain;
  EXPECT_NEAR(shift.mean().item<double>(), 1, 0.01);
  EXPECT_LT(relative_error(sample(2, ", labels = 1, guidance = 3") - plain, 3 * shift), 1e-5);
}

TEST_F(GaussianPrior, PreconditionsABareNetwork) {
  // F = 0 makes EDM's wrapper the exact denoiser of N(0, sigma_data^2).
  spoil = [](const at::Tensor& output) { return at::zeros_like(output); };
  const at::Tensor x = golden_tensor("x", {2, 2, 3});
  const std::string table = "type = 'denoise', denoiser = 'f', in = 'x', out = 'y', ";
  const std::map<std::string, Value> values = {{"x", x}, {"sigma", at::ones({2})}};
  EXPECT_TRUE(
      run(table + "preconditioning = 'edm', sigma_data = 2", values).tensor("y").allclose(0.8 * x));
  run(table + "preconditioning = 'iddpm'", values);
  EXPECT_THAT(levels_seen, ::testing::ElementsAre(0, 495));
}

TEST_F(GaussianPrior, RefusesWhatMakesNoSense) {
  EXPECT_INPUT_ERROR(sample(1, ", guidance = 2"), "needs 'labels'");
  EXPECT_INPUT_ERROR(sample(1, ", labels = 1.5"), "a key or a whole number");
  EXPECT_INPUT_ERROR(sample(1, ", sigma_min = 100"), "must be above 'sigma_min' (100)");
  EXPECT_INPUT_ERROR(sample(1, ", sigma_data = 1"), "set it on the network");
  EXPECT_INPUT_ERROR(guide(at::zeros({3}), ""), "a floating-point batch");
  spoil = [](const at::Tensor& output) { return output.flatten(1); };
  EXPECT_INPUT_ERROR(guide(at::zeros({1, 2, 3}), ""), "of its input's shape [32, 2, 3]");
}

TEST(DiffusionNoise, DrawsEachDistribution) {
  const auto log_sigma = [](const std::string& keys) {
    const at::Tensor x = at::ones({20000, 2}, at::kDouble);
    const State state = testing::inject("type = 'diffusion_noise', in = 'x', out = 'y', " + keys,
                                        state_holding({{"x", x}}));
    const at::Tensor& sigma = state.tensor("sigma");
    EXPECT_NEAR(((state.tensor("y") - x) / sigma.unsqueeze(1)).std().item<double>(), 1, 0.02);
    return sigma.log();
  };
  const at::Tensor edm = log_sigma("levels = 'edm'");
  EXPECT_NEAR(edm.mean().item<double>(), -1.2, 0.03);
  EXPECT_NEAR(edm.std().item<double>(), 1.2, 0.03);
  const at::Tensor vp = log_sigma("levels = 'vp'");
  EXPECT_NEAR(vp.max().item<double>(), std::log(152.17), 0.01);
  EXPECT_NEAR(vp.median().item<double>(), std::log(3.413), 0.05);
  const at::Tensor ve = log_sigma("levels = 've'");
  EXPECT_NEAR(ve.min().item<double>(), std::log(0.02), 0.01);
  EXPECT_NEAR(ve.mean().item<double>(), std::log(0.02 * 100) / 2, 0.05);
  EXPECT_INPUT_ERROR(log_sigma("levels = 'vp', log_mean = 0"), "applies to levels \"edm\"");
}

TEST(DenoisingLoss, WeighsEachSampleByItsLevel) {
  using loss_tests::doubles;
  loss_tests::LossBench bench;
  bench.set(doubles({1, 1, 2, 0}, {2, 2}), at::zeros({2, 2}, at::kDouble));
  bench.state.set("sigma", doubles({0.5, 2}));
  EXPECT_DOUBLE_EQ(bench.compared("denoising"), (8 * 1 + 4.25 * 2) / 2);
  EXPECT_DOUBLE_EQ(bench.compared("denoising", "weighting = 've', reduction = 'sum'"),
                   (4 * 2 + 0.25 * 4) / 2);
  bench.state.set("sigma", doubles({1}));
  EXPECT_INPUT_ERROR(bench.compared("denoising"), "a level for each of the 2 samples");
}

}  // namespace
}  // namespace lockstep::diffusion_tests
