// The losses of a recogniser and a tagger. tests/e2e/test_task_injectors.py has PyTorch's values.

#include "core/tensor/noise.h"
#include "pipeline/injector_rig.h"
#include "pipeline/loss_bench.h"
#include "pipeline/losses/ctc_paths.h"
#include "support/host_reads.h"

namespace lockstep::loss_tests {
namespace {

at::Tensor ctc_ids(std::initializer_list<int64_t> ids, int64_t samples) {
  return at::tensor(ids, at::kLong).view({samples, -1});
}

TEST(CtcWithoutWaiting, HasTheValuesAndGradientsOfATen) {
  int64_t without_a_path = 0;
  for (int64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Random random{Key(seed)};
    const int64_t samples = random.integer(1, 5);
    const int64_t size = random.integer(1, 12);
    const int64_t classes = random.integer(2, 5);
    const int64_t blank = random.integer(0, classes - 1);
    const at::Tensor labels = at::full({samples, random.integer(1, 6)}, blank, at::kLong);
    std::vector<int64_t> frames;
    std::vector<int64_t> lengths;
    for (int64_t b = 0; b < samples; ++b) {
      frames.push_back(random.integer(0, size));
      lengths.push_back(random.integer(0, labels.size(1)));
      for (int64_t i = 0; i < lengths.back(); ++i)
        labels[b][i] = (blank + random.integer(1, classes - 1)) % classes;
    }
    const at::Tensor ours = normal_noise(Key(seed), {samples, size, classes}, at::kDouble) * 4;
    const at::Tensor theirs = ours.clone().requires_grad_();
    const auto losses = [&] {
      const testing::HostReads reads;
      at::Tensor result = ctc_without_waiting(
          {ours.log_softmax(2), at::tensor(frames), labels, at::tensor(lengths), blank});
      EXPECT_EQ(reads.count(), 0);
      return result;
    };
    const at::Tensor expected = at::ctc_loss(theirs.log_softmax(2).transpose(0, 1), labels, frames,
                                             lengths, blank, at::Reduction::None, true);
    EXPECT_TRUE(losses().allclose(expected, 1e-10, 1e-10));
    ours.requires_grad_();
    const at::Tensor found = losses();
    EXPECT_TRUE(found.allclose(expected, 1e-10, 1e-10));
    const at::Tensor weights = chirp({samples}, 1);
    (found * weights).sum().backward();
    (expected * weights).sum().backward();
    EXPECT_TRUE(ours.grad().allclose(theirs.grad(), 1e-9, 1e-10));
    without_a_path += expected.eq(0).sum().item<int64_t>();
  }
  EXPECT_GT(without_a_path, 10);
}

constexpr const char* kCtcTable = "type = 'ctc', logits = 'x', labels = 'ids'";

// Of the 27 paths through three frames, 5 spell "12" and 1 spells "11".
TEST(Ctc, CountsThePathsOfEvenScores) {
  LossBench bench;
  bench.state.set("x", at::zeros({2, 3, 3}, at::kDouble));
  bench.state.set("ids", ctc_ids({1, 2, -100, 1, 1, -100}, 2));
  const double total = std::log(27.0 / 5) + std::log(27.0);
  const std::string table = kCtcTable;
  EXPECT_NEAR(bench.value(table), total / 4, 1e-12);
  EXPECT_NEAR(bench.value(table + ", reduction = 'per_sample'"), total / 2, 1e-12);
  EXPECT_NEAR(bench.value(table + ", reduction = 'per_label'"), total / 4, 1e-12);
}

TEST(Ctc, LabelsThatDoNotFitAreRefusedOrCounted) {
  LossBench bench;
  bench.state.set("x", at::zeros({2, 3, 3}, at::kDouble));
  bench.state.set("frames", at::tensor({3, 2}, at::kLong));
  bench.state.set("ids", ctc_ids({1, 2, 1, 1}, 2));
  const std::string table = std::string(kCtcTable) + ", lengths = 'frames'";
  EXPECT_INPUT_ERROR(bench.value(table), "'ids' needs more frames than 'x' has, for sample 1");
  EXPECT_NEAR(bench.value(table + ", too_long = 'skip'"), std::log(27.0 / 5) / 4, 1e-12);
  EXPECT_EQ(bench.reports.at("too_long"), 0.5);
  bench.state.set("frames", at::tensor({3, 240}, at::kLong));
  EXPECT_INPUT_ERROR(bench.value(table), "'frames' holds the length 240, but 'x' has 3 frames");
}

TEST(Ctc, RefusesIdsThatAreNoLetters) {
  LossBench bench;
  bench.state.set("x", at::zeros({1, 9, 3}));
  for (const int64_t wrong : {0, 3, -100}) {
    bench.state.set("ids", ctc_ids({1, wrong, 2}, 1));
    EXPECT_INPUT_ERROR(bench.value(kCtcTable), "holds the blank (0) or an id outside");
  }
  EXPECT_INPUT_ERROR(bench.value(std::string(kCtcTable) + ", blank = 3"), "only 3 classes");
  bench.state.set("ids", Values{"one", "two"});
  EXPECT_INPUT_ERROR(bench.value(kCtcTable), "'ids' must be a tensor, but is text [2]");
}

TEST(BinaryCrossEntropy, WeighsPositivesAndLeavesIgnoredLabelsOut) {
  const std::string table = "type = 'binary_cross_entropy', logits = 'x', labels = 'y'";
  LossBench bench;
  bench.state.set("x", doubles({0, std::log(3.0), std::log(3.0), NAN}, {2, 2}));
  bench.state.set("y", at::tensor({1, 1, 0, 255}, at::kLong).view({2, 2}));
  EXPECT_NEAR(bench.value(table + ", ignore_label = 255, pos_weight = [1, 5]"),
              (std::log(2.0) + (5 * std::log(4.0 / 3)) + std::log(4.0)) / 3, 1e-12);
  EXPECT_INPUT_ERROR(bench.value(table), "a label outside 0 to 1, for sample 1");
  EXPECT_INPUT_ERROR(bench.value(table + ", ignore_label = 255, pos_weight = [1, 2, 3]"),
                     "a class for each 'pos_weight'");
  bench.state.set("y", doubles({1, 0}));
  EXPECT_INPUT_ERROR(bench.value(table), "'y' must be [2, 2]");
}

}  // namespace
}  // namespace lockstep::loss_tests
