// Mixup, CutMix and SpecAugment. tests/e2e/test_task_injectors.py compares them with PyTorch's.

#include "pipeline/injector_rig.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

constexpr const char* kMixedKeys =
    "in = 'x', out = 'y', labels = 'l', out_labels = 'soft', classes = 2, ";

// Sample b is filled with its class, b mod 2.
State two_flat_classes(int64_t samples) {
  const at::Tensor labels = at::arange(samples) % 2;
  return state_holding(
      {{"x", labels.view({-1, 1, 1, 1}).repeat({1, 1, 9, 12}).to(at::kDouble)}, {"l", labels}});
}

TEST(Mixing, EachLabelHasTheSharesOfItsPicture) {
  for (const std::string type :
       {"type = 'mixup'", "type = 'cutmix'", "type = 'mixup', cutmix_alpha = 1, prob = 0.7"}) {
    State state = two_flat_classes(200);
    if (type == "type = 'cutmix'") state.set_padding("x", {3, (at::arange(200) % 9) + 4, 12});
    state = inject(kMixedKeys + type + ", per_sample = true", state);
    const at::Tensor shares = state.padding("y").sample_means(state.tensor("y"));
    EXPECT_TRUE(state.tensor("soft").allclose(at::stack({1 - shares, shares}, 1))) << type;
    EXPECT_GT((shares * (1 - shares)).gt(0).sum().item<int64_t>(), 100) << type;
  }
}

TEST(Mixing, SwitchesAndRestsAsOftenAsItIsTold) {
  const std::string table = "type = 'mixup', cutmix_alpha = 50, alpha = 50, per_sample = true, ";
  const State state =
      inject(kMixedKeys + table + "prob = 0.8, switch_prob = 0.25", two_flat_classes(4000));
  const at::Tensor y = state.tensor("y").flatten(1);
  const auto share = [](const at::Tensor& is) { return is.to(at::kDouble).mean().item<double>(); };
  EXPECT_NEAR(share(y.amax(1).ne(y.amin(1))), 0.2, 0.025);
  EXPECT_NEAR(share(y.frac().ne(0).all(1)), 0.6, 0.025);
}

TEST(Mixing, SharesHaveTheMomentsOfTheirBetaDistribution) {
  for (const double alpha : {0.001, 0.2, 1.0, 8.0}) {
    const State state =
        inject(fmt::format("{}type = 'mixup', per_sample = true, alpha = {}", kMixedKeys, alpha),
               two_flat_classes(6000));
    const at::Tensor own = state.tensor("soft").gather(1, state.tensor("l").unsqueeze(1));
    EXPECT_NEAR(own.mean().item<double>(), 0.5, 0.02) << alpha;
    EXPECT_NEAR(own.var().item<double>() * 4 * ((2 * alpha) + 1), 1, 0.05) << alpha;
  }
}

TEST(Mixing, AMaskGetsTheBoxOfItsPictureAtItsOwnSize) {
  State state = two_flat_classes(20);
  const auto doubled = [](const at::Tensor& x) {
    return x.squeeze(1).repeat_interleave(2, 1).repeat_interleave(2, 2).to(at::kLong);
  };
  state.set("mask", doubled(state.tensor("x")));
  const std::string keys = "in = ['x', 'mask'], out = ['y', 'z'], per_sample = true";
  const State mixed = inject("type = 'cutmix', " + keys, state);
  EXPECT_FALSE(mixed.tensor("y").equal(state.tensor("x")));
  EXPECT_TRUE(mixed.tensor("z").equal(doubled(mixed.tensor("y"))));
  EXPECT_INPUT_ERROR(inject("type = 'mixup', " + keys, state), "cutmix takes masks");
}

TEST(Mixing, AClipKeepsItsLengthAndHearsNoPadding) {
  State state = state_holding({{"x", at::tensor({1., 1., 99., 3., 3., 3.}).view({2, 3})}});
  state.set_padding("x", {1, at::tensor({2, 3}), 3});
  state = inject("type = 'mixup', in = 'x', out = 'y', alpha = 1e6", state);
  EXPECT_TRUE(state.tensor("y").flatten().allclose(at::tensor({2., 2., 0., 2., 2., 1.5}), 0.01));
  EXPECT_THAT(elements(state.padding("y").lengths_along(state.tensor("y"), 1)), ElementsAre(2, 3));
}

TEST(Mixing, ValidationIsLeftAloneAndMistakesAreNamed) {
  for (const std::string type : {"type = 'mixup'", "type = 'cutmix'"}) {
    const State state = inject(kMixedKeys + type, two_flat_classes(3), {.training = false});
    EXPECT_TRUE(state.tensor("y").is_same(state.tensor("x")));
    EXPECT_THAT(elements(state.tensor("soft")), ElementsAre(1, 0, 0, 1, 1, 0));
    EXPECT_NO_THROW(inject(kMixedKeys + type, two_flat_classes(1), {.training = false}));
    EXPECT_INPUT_ERROR(inject(kMixedKeys + type, two_flat_classes(1)), "at least 2 samples");
    EXPECT_INPUT_ERROR(
        inject(type + ", in = 'x', out = 'y', labels = 'l', out_labels = 'soft'", state),
        "'classes' must say how many");
    State wrong = two_flat_classes(3);
    wrong.set("l", at::arange(3));
    EXPECT_INPUT_ERROR(inject(kMixedKeys + type, wrong), "classes 0 to 1, for sample 2");
  }
}

TEST(SpecAugment, StaysWithinEachSamplesTrueFrames) {
  const at::Tensor lengths = at::arange(300) % 40;
  const at::Tensor x = numbered({300, 5, 40}) + 0.25;
  State state = state_holding({{"x", x}});
  const Padding padding(2, lengths, 40);
  state.set_padding("x", padding);
  const std::string table =
      "type = 'spec_augment', in = 'x', out = 'y', time_mask_param = 100, freq_mask_param = 3";
  const at::Tensor y = inject(table + ", n_time_masks = 1, p = 0.5", state).tensor("y");
  const at::Tensor changed = y.ne(x);
  EXPECT_TRUE(changed.equal(padding.fill(changed, false)));
  EXPECT_TRUE(y.allclose(at::where(changed, padding.sample_means(x).view({-1, 1, 1}), x)));

  const std::string in_time = ", n_time_masks = 1, p = 0.5, n_freq_masks = 0, zero_masking = true";
  const at::Tensor zeroed = inject(table + in_time, state).tensor("y");
  const at::Tensor widths = zeroed.eq(0).all(1).sum(1);
  EXPECT_TRUE((2 * widths).le(lengths).all().item<bool>());
  EXPECT_GT(widths.sum().item<double>(), 0.17 * lengths.sum().item<double>());

  State turned = state_holding({{"x", x.mT()}, {"x_length", lengths}});
  EXPECT_TRUE(inject(table + in_time + ", time_dim = -2", turned).tensor("y").mT().equal(zeroed));
  EXPECT_INPUT_ERROR(inject(table + ", time_dim = -2", state), "set time_dim = -1");
  EXPECT_TRUE(inject(table, state, {.training = false}).tensor("y").is_same(x));
}

}  // namespace
}  // namespace lockstep::testing
