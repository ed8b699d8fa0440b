#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "core/tensor/noise.h"
#include "pipeline/metrics/bootstrap.h"
#include "support/files.h"

namespace lockstep {
namespace {

struct MeasuredBatch {
  std::shared_ptr<Metric> metric;
  std::vector<ItemResult> items;
  double value() const { return value_of(*metric, items); }
};

MeasuredBatch measure_batch(const std::string& options, const Value& prediction,
                            const Value& target, const Padding& padding = {}) {
  MeasuredBatch batch{
      from_toml<std::shared_ptr<Metric>>("prediction = 'p'\ntarget = 't'\n" + options)};
  State state;
  state.set("p", prediction);
  state.set("t", target);
  state.set_padding("t", padding);
  const int64_t count = target.is_list() ? std::ssize(target.list()) : target.tensor().size(0);
  for (const MetricSample& sample : batch.metric->samples(state, count))
    batch.items.push_back(batch.metric->measure({{&sample, 1}}));
  return batch;
}

at::Tensor metric_noise(int64_t seed, at::IntArrayRef shape) {
  return uniform_noise(Key(seed), shape, at::kFloat);
}

at::Tensor metric_labels(int64_t seed, at::IntArrayRef shape, int64_t classes) {
  return metric_noise(seed, shape).mul(classes).to(at::kLong);
}

TEST(Metrics, AWeightCountsAsThatManyCopiesOfTheItem) {
  constexpr int64_t kItems = 23;
  const at::Tensor scores = metric_noise(1, {kItems, 4}).mul(6).round() - 3;
  const at::Tensor labels = metric_labels(2, {kItems}, 4);
  const at::Tensor tags = metric_labels(3, {kItems, 4}, 3) - 1;
  const std::vector<std::pair<std::string, at::Tensor>> cases = {
      {"type = 'accuracy'", labels},
      {"type = 'f1'", labels},
      {"type = 'miou'", labels},
      {"type = 'auc'", labels},
      {"type = 'map'\nignore_label = -1", tags},
      {"type = 'auc'\nignore_label = -1", tags},
      {"type = 'f1'\nignore_label = -1", tags},
      {"type = 'frechet'", metric_noise(4, {kItems, 4})}};
  ItemWeights weights{kLanes, {kItems, std::array<uint8_t, kLanes>{}}};
  const at::Tensor draws = metric_labels(5, {kLanes, kItems}, kItems);
  for (int64_t i = 0; i < draws.numel(); ++i) ++weights.items[host_values(draws)[i]][i / kItems];
  for (const auto& [options, target] : cases) {
    const MeasuredBatch batch = measure_batch(options, scores, target);
    const Lanes values = batch.metric->statistic(batch.items)(weights);
    for (const int64_t lane : {0, 17, 63}) {
      const MeasuredBatch copies = measure_batch(options, scores.index_select(0, draws[lane]),
                                                 target.index_select(0, draws[lane]));
      EXPECT_NEAR(values[lane], copies.value(), 1e-10) << options;
    }
  }
}

TEST(Metrics, PaddingAndIgnoredLabelsCountInNothing) {
  const at::Tensor scores = metric_noise(1, {2, 3, 9}) - 0.5;
  const at::Tensor labels = metric_labels(2, {2, 9}, 3);
  const at::Tensor lengths = at::tensor({9, 4}, at::kLong);
  const Padding padding(1, lengths, 9);
  const at::Tensor spoilt = Padding(2, lengths, 9).fill(scores, NAN);
  const at::Tensor rows = scores.transpose(1, 2).flatten(0, 1).narrow(0, 0, 13);
  for (const std::string type : {"accuracy", "f1", "miou", "map", "auc"}) {
    const std::string options = "type = '" + type + "'\n";
    const double wanted = measure_batch(options, rows, labels.flatten().narrow(0, 0, 13)).value();
    EXPECT_DOUBLE_EQ(measure_batch(options, spoilt, labels, padding).value(), wanted) << type;
    EXPECT_DOUBLE_EQ(measure_batch(options, spoilt, padding.fill(labels, -100)).value(), wanted);
    EXPECT_DOUBLE_EQ(
        measure_batch(options + "class_dim = -1", spoilt.transpose(1, 2), labels, padding).value(),
        wanted);
    EXPECT_TRUE(std::isnan(measure_batch(options, spoilt, labels).value())) << type;
  }
  const at::Tensor clean = at::zeros({2, 9});
  EXPECT_NEAR(measure_batch("type = 'psnr'", padding.fill(clean + 0.1, 7), clean, padding).value(),
              20, 1e-6);
}

TEST(Metrics, AnIgnoredClassIsNoClassButTakingAnotherForItIsAMiss) {
  const auto batch = measure_batch("type = 'miou'\nignore_label = 0", at::tensor({1, 0, 1, 2}),
                                   at::tensor({0, 1, 1, 2}));
  EXPECT_DOUBLE_EQ(batch.value(), (0.5 + 1) / 2);
}

TEST(Metrics, TheFrechetDistanceOfAShiftIsItsSquareEvenWithFewerItemsThanFeatures) {
  const at::Tensor features = metric_noise(1, {5, 40}).to(at::kDouble);
  EXPECT_NEAR(measure_batch("type = 'frechet'", features + 0.5, features).value(), 10, 1e-10);
}

TEST(Metrics, TextsAreComparedAsWrittenUnlessAsked) {
  const Values heard = {"cafe\u0301 ΟΔΟΣ"};
  const Values said = {"caf\u00e9 οδος"};
  EXPECT_EQ(measure_batch("type = 'wer'", heard, said).value(), 1);
  EXPECT_EQ(measure_batch("type = 'wer'\nunicode = 'NFC'", heard, said).value(), 0.5);
  EXPECT_EQ(measure_batch("type = 'wer'\nunicode = 'NFC'\nlowercase = true", heard, said).value(),
            0);
}

TEST(Metrics, WhatCouldBeReadInTwoWaysIsRefused) {
  const auto refuses = [](const std::string& type, const Value& prediction, const Value& target,
                          const std::string& message) {
    EXPECT_INPUT_ERROR(measure_batch("type = '" + type + "'", prediction, target).value(), message);
  };
  const at::Tensor chances = metric_noise(1, {6, 3});
  refuses("f1", chances, chances.round(), "set threshold = 0.5");
  refuses("f1", chances, chances, "soft labels");
  refuses("accuracy", chances, at::ones({6, 3}), "use f1 or map");
  refuses("miou", chances, at::full({6}, 255, at::kLong), "set ignore_label = 255");
  refuses("miou", at::zeros({2, 4, 4}), at::zeros({2, 4, 4}), "several labels or just one");
  refuses("f1", at::zeros({2, 7, 3}), at::zeros({2, 7}, at::kLong), "class_dim = -1");
  refuses("psnr", chances, chances * 255, "set 'data_range'");
  refuses("wer", chances, chances, "decode it first");
  refuses("cer", Values{std::string(100'001, 'a')}, Values{"a"}, "split the item");
}

TEST(Bootstrap, CoversTheTrueAccuracyAboutAsOftenAsItSays) {
  constexpr int kSets = 200;
  const auto metric =
      from_toml<std::shared_ptr<Metric>>("type='accuracy'\nprediction='p'\ntarget='t'");
  int covered = 0;
  for (int set = 0; set < kSets; ++set) {
    Random random{Key(set)};
    std::vector<ItemResult> items;
    for (int i = 0; i < 150; ++i)
      items.push_back({.sum = random.uniform() < 0.7 ? 1.0 : 0.0, .count = 1});
    const auto interval = bootstrap_interval(*metric, items, Key(set).fold(1), 256);
    ASSERT_TRUE(interval);
    if (interval->low <= 0.7 && 0.7 <= interval->high) ++covered;
  }
  EXPECT_NEAR(covered, kConfidence * kSets, 8);
}

}  // namespace
}  // namespace lockstep
