#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "optim/ema.h"

namespace lockstep {
namespace {

TEST(EmaHalfLife, HalvesOverThatManySamplesAtAnyBatch) {
  for (const int64_t batch : {1, 8, 64}) {
    const at::Tensor average = at::ones({3}, at::kDouble);
    Ema ema(from_toml<EmaOptions>("half_life = 64\nwarmup = false"), {{"w", average}},
            {{"w", at::zeros({3}, at::kDouble)}}, batch);
    for (int64_t seen = 0; seen < 64; seen += batch) {
      ema.update(at::scalar_tensor(false, at::kBool));
      ema.update(at::scalar_tensor(true, at::kBool));
    }
    EXPECT_NEAR(average[0].item<double>(), 0.5, 1e-12) << batch;
  }
}

TEST(EmaHalfLife, RampsUpWithTheSamplesSeen) {
  constexpr double kBatch = 32;
  const at::Tensor average = at::full({1}, 100, at::kDouble);
  const at::Tensor weight = at::zeros({1}, at::kDouble);
  Ema ema(from_toml<EmaOptions>("half_life = 100"), {{"w", average}}, {{"w", weight}}, 32);
  double expected = 100;
  for (int step = 0; step < 100; ++step) {
    weight.fill_(std::sin(step));
    ema.update(at::scalar_tensor(false, at::kBool));
    const double half_life = std::min(100.0, 0.05 * step * kBatch);
    const double keep = std::pow(0.5, kBatch / std::max(half_life, 1e-8));
    expected = (keep * expected) + ((1 - keep) * std::sin(step));
    ASSERT_NEAR(average.item<double>(), expected, 1e-12) << step;
  }
}

TEST(EmaHalfLife, ExcludesARate) {
  EXPECT_THAT([] { from_toml<EmaOptions>("half_life = 100\nrate = 0.9"); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("give only one")));
}

}  // namespace
}  // namespace lockstep
