#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <cmath>

#include "loss_bench.h"

namespace lockstep::loss_tests {

TEST(GanLosses, FollowTheirFormulas) {
  const auto sp = [](double x) { return std::log1p(std::exp(x)); };
  struct Case {
    std::string variant;
    double discriminator;
    double generator;
  };
  // The real scores are 2 and 0.5 (mean 1.25), and the fake ones -3 and 1 (mean -1).
  const std::vector<Case> cases{
      {"non_saturating", (sp(-2) + sp(-0.5) + sp(-3) + sp(1)) / 2, (sp(3) + sp(-1)) / 2},
      {"relativistic", (sp(-3) + sp(-1.5) + sp(-4.25) + sp(-0.25)) / 2,
       (sp(3) + sp(1.5) + sp(4.25) + sp(0.25)) / 4},
      {"least_squares", (1 + 0.25 + 9 + 1) / 2, 16.0 / 2},
      {"hinge", (0.5 + 2) / 2, 1},
      {"wasserstein", -2.25, 1}};
  const at::Tensor fake = doubles({-3, 1});
  const at::Tensor real = doubles({2, 0.5});
  for (const Case& c : cases) {
    const std::string variant = fmt::format("variant = '{}'", c.variant);
    LossBench bench;
    bench.set(fake, real);
    EXPECT_NEAR(bench.compared("discriminator_gan", variant), c.discriminator, 1e-12) << variant;
    EXPECT_NEAR(bench.compared("generator_gan", variant), c.generator, 1e-12) << variant;
    // Two discriminators, whose maps differ in size.
    bench.set(Values{fake, fake.repeat({3, 1})}, Values{real, real.repeat({3, 1})});
    EXPECT_NEAR(bench.compared("discriminator_gan", variant), 2 * c.discriminator, 1e-12);
    EXPECT_NEAR(bench.compared("generator_gan", variant), 2 * c.generator, 1e-12);
  }
}

TEST(GanLosses, OnlyTheGeneratorsSideReachesTheSamples) {
  LossBench bench;
  const at::Tensor fake = doubles({1, 2}).requires_grad_();
  const at::Tensor real = doubles({3, 5}).requires_grad_();
  const at::Tensor weight = doubles({2}).requires_grad_();
  bench.set(fake, real);
  bench.network = [&](const Values& in) {
    return Values{Values{in.at(0).tensor() * weight}, Values{in.at(0).tensor() * 100}};
  };
  const std::string call = "network = 'critic', results = 0, ";
  bench.compare("discriminator_gan", call + "variant = 'wasserstein'").backward();
  EXPECT_DOUBLE_EQ(weight.grad().item<double>(), 1.5 - 4);
  EXPECT_FALSE(fake.grad().defined());
  bench.compare("generator_gan", call + "variant = 'relativistic'").backward();
  EXPECT_TRUE(fake.grad().lt(0).all().item<bool>());
  EXPECT_FALSE(real.grad().defined());
}

TEST(GanLosses, OnlyARelativisticGeneratorNeedsReal) {
  const std::string table = "type = 'generator_gan', fake = 'fake'";
  EXPECT_THAT(read_loss(table + ", real = 'real'")->inputs(0), ::testing::ElementsAre("fake"));
  EXPECT_INPUT_ERROR(read_loss(table + ", variant = 'relativistic'"), "add 'real'");
}

constexpr const char* kR1 = "type = 'r1_penalty', network = 'critic', real = 'real'";

/// Scores each of N elements as w x^2, so that a sample's slope is 2 w x / N.
LossBench quadratic_critic(const at::Tensor& w) {
  LossBench bench;
  bench.network = [w](const Values& in) { return Values{w * in.at(0).tensor().square()}; };
  return bench;
}

TEST(SlopePenalties, R1HasTheRightValueAndGradient) {
  const at::Tensor w = doubles({3}).requires_grad_();
  LossBench bench = quadratic_critic(w);
  bench.state.set("real", doubles({1, 2, 3, 4}, {2, 2}));
  const at::Tensor penalty = bench.compute(kR1);  // w^2 (5 + 25) / 2 / 2
  EXPECT_DOUBLE_EQ(penalty.item<double>(), 9 * 7.5);
  penalty.backward();
  EXPECT_DOUBLE_EQ(w.grad().item<double>(), 6 * 7.5);
  EXPECT_FALSE(bench.state.tensor("real").requires_grad());
}

TEST(SlopePenalties, WorkWhereNoGraphIsRecorded) {
  LossBench bench = quadratic_critic(doubles({3}).requires_grad_());
  const auto expect_value = [&] {
    bench.state.set("real", doubles({1, 2, 3, 4}, {2, 2}));
    const at::Tensor penalty = bench.compute(kR1);
    EXPECT_DOUBLE_EQ(penalty.item<double>(), 9 * 7.5);
    EXPECT_FALSE(penalty.requires_grad());
    EXPECT_FALSE(c10::GradMode::is_enabled());
  };
  const c10::NoGradGuard no_grad;
  expect_value();
  const c10::InferenceMode inference;
  expect_value();
}

TEST(SlopePenalties, EachDiscriminatorHasItsOwn) {
  LossBench bench;
  bench.state.set("real", doubles({1}, {1, 1}));
  bench.network = [](const Values& in) {
    return Values{Values{in[0].tensor() * 2, in[0].tensor() * -2}, at::ones({1})};
  };
  EXPECT_DOUBLE_EQ(bench.value(std::string(kR1) + ", results = 0"), 2 + 2);
  EXPECT_INPUT_ERROR(bench.value(kR1), "critic(real) has no gradient");
  EXPECT_INPUT_ERROR(read_loss("type = 'r1_penalty', real = 'real'"), "network");
}

TEST(SlopePenalties, GradientPenaltyDrawsOnePointASampleFromItsKey) {
  // At the share s, the slope is (3, 4) s, so the mean of (5 s - 1)^2 is 13 / 3.
  LossBench bench = quadratic_critic(doubles({1}));
  bench.set(doubles({3, 4}).expand({20'000, 2}), at::zeros({20'000, 2}, at::kDouble));
  const double first = bench.compared("gradient_penalty", "network = 'critic'");
  EXPECT_NEAR(first, 13.0 / 3, 0.12);
  EXPECT_EQ(bench.compared("gradient_penalty", "network = 'critic'"), first);
  bench.key = Key(2);
  EXPECT_NE(bench.compared("gradient_penalty", "network = 'critic'"), first);
}

TEST(SlopePenalties, GradientPenaltyIsDifferentiableEvenWhereTheCriticIsFlat) {
  const at::Tensor w = doubles({2}).requires_grad_();
  LossBench bench = quadratic_critic(w);
  const at::Tensor samples = doubles({3, 4, 0, 0}, {2, 2});
  bench.set(samples, samples);
  const at::Tensor penalty = bench.compare("gradient_penalty", "network = 'critic'");
  EXPECT_DOUBLE_EQ(penalty.item<double>(), (81.0 + 1) / 2);  // ((5 w - 1)^2 + 1) / 2
  penalty.backward();
  EXPECT_DOUBLE_EQ(w.grad().item<double>(), 45);
}

}  // namespace lockstep::loss_tests
