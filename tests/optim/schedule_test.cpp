#include "optim/schedule.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "support/golden.h"

namespace lockstep {
namespace {

using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::ThrowsMessage;

constexpr RunShape kHundredSteps{.steps = 100, .batch = 8, .epoch_items = 80};

std::shared_ptr<Schedule> fitted(const std::string& keys, const RunShape& run = kHundredSteps) {
  auto schedule = from_toml<std::map<std::string, std::shared_ptr<Schedule>>>("s = {" + keys + "}");
  schedule["s"]->fit(run);
  return schedule["s"];
}

void expect_factors(const std::string& keys, const std::vector<int64_t>& steps,
                    const std::vector<double>& expected) {
  const auto schedule = fitted(keys);
  std::vector<double> factors;
  factors.reserve(steps.size());
  for (const int64_t step : steps) factors.push_back(schedule->rate(4, step) / 4);
  EXPECT_THAT(factors, Pointwise(DoubleNear(1e-12), expected)) << keys;
}

void expect_refusal(const std::string& keys, const std::string& text,
                    const RunShape& run = kHundredSteps) {
  EXPECT_THAT([&] { fitted(keys, run); }, ThrowsMessage<InputError>(HasSubstr(text)));
}

TEST(Schedule, WsdHoldsAndThenCoolsDown) {
  expect_factors("type = 'wsd', warmup = 10", {0, 5, 10, 80, 85, 100}, {0, 0.5, 1, 1, 0.5, 0});
  expect_factors("type = 'wsd', unit = 'epochs', cooldown = 4, shape = 'linear', min_factor = 0.2",
                 {60, 70, 100}, {1, 0.8, 0.2});
  expect_refusal("type = 'wsd', warmup = 50, cooldown = 60", "overlap");
}

TEST(Schedule, ALongerWsdRunIsTheSameUpToTheCooldown) {
  for (const char* keys : {"type = 'wsd'", "type = 'wsd', unit = 'samples', cooldown = 101"}) {
    const auto schedule = fitted(keys);
    const int64_t steps = schedule->steps_before_cooldown().value();
    EXPECT_EQ(schedule->rate(1, steps - 1), schedule->share_in_run_of(300, steps - 1));
    EXPECT_LT(schedule->rate(1, steps), schedule->share_in_run_of(300, steps));
  }
}

TEST(Schedule, CosineMatchesTheGoldenRates) {
  const testing::Golden golden("diffusion", at::kFloat);
  for (const char* name : {"warmup_cosine", "warmup_cosine_no_warmup"}) {
    const auto& options = golden.at_case(name)["options"];
    const double base = options["max_lr"];
    const auto schedule =
        fitted(fmt::format("type = 'cosine', warmup = {}, start_factor = {}, min_factor = {}",
                           options["warmup_steps"].get<int>(),
                           options["warmup_start_lr"].get<double>() / base,
                           options["min_lr"].get<double>() / base),
               {.steps = options["total_steps"]});
    for (int i = 0; const int64_t step : options["at"]) {
      golden.expect_value(name, "lr", schedule->rate(base, step), i++);
    }
  }
}

TEST(Schedule, CosineHoldsAtItsMinimum) {
  expect_factors("type = 'cosine', length = 20, min_factor = 0.2", {0, 10, 20, 30, 40, 5000},
                 {1, 0.6, 0.2, 0.2, 0.2, 0.2});
}

TEST(Schedule, DropsBeginOnTheirOwnStep) {
  expect_factors("type = 'step', every = 10, factor = 0.5", {0, 9, 10, 19, 20},
                 {1, 1, 0.5, 0.5, 0.25});
  expect_factors("type = 'multi_step', milestones = [7, 3], factor = 0.5", {2, 3, 6, 7, 99},
                 {1, 0.5, 0.5, 0.25, 0.25});
}

TEST(Schedule, LinearHoldsFallsAndStays) {
  expect_factors("type = 'linear', hold = 60", {0, 60, 70, 100, 150}, {1, 1, 0.75, 0, 0});
  expect_factors("type = 'linear', hold = 10, decay = 20, offset = 15, min_factor = 0.2",
                 {0, 5, 15, 16}, {0.8, 0.6, 0.2, 0.2});
  expect_factors("type = 'linear', warmup = 10, hold = 10", {5, 10, 20, 60}, {0.5, 1, 1, 0.5});
}

TEST(Schedule, CosineRestarts) {
  expect_factors("type = 'cosine_restarts', periods = 10, growth = 2", {0, 5, 10, 20, 30, 50},
                 {1, 0.5, 1, 0.5, 1, 0.5});
  expect_factors(
      "type = 'cosine_restarts', warmup = 2, periods = [4, 8], peaks = [1, 0.5, 0.3], "
      "min_factor = 0.1",
      {1, 2, 4, 6, 10, 14, 22, 8'000'000'010}, {0.5, 1, 0.55, 0.5, 0.3, 0.3, 0.3, 0.2});
}

TEST(Schedule, WarmupComesBeforeAnyType) {
  for (const std::string type : {"'constant'", "'step', every = 50", "'multi_step', milestones = 9",
                                 "'linear'", "'cosine'", "'cosine_restarts', periods = 9"}) {
    expect_factors("warmup = 4, type = " + type, {0, 1, 2, 3, 4}, {0, 0.25, 0.5, 0.75, 1});
  }
}

TEST(Schedule, UnitsDescribeTheSameCurve) {
  EXPECT_TRUE(rc::check([] {
    const int64_t batch = *rc::gen::inRange<int64_t>(1, 100);
    const int64_t step = *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, 120));
    const std::string type = *rc::gen::element<std::string>(
        "'step', every", "'multi_step', milestones", "'linear', hold", "'cosine', length",
        "'cosine_restarts', periods");
    const auto rate = [&](const char* unit, double per_step) {
      return fitted(fmt::format("unit = '{}', warmup = {}, type = {} = {}", unit, 6 * per_step,
                                type, 20 * per_step),
                    {.steps = 100, .batch = batch, .epoch_items = 4 * batch})
          ->rate(1, step);
    };
    RC_ASSERT(std::abs(rate("samples", static_cast<double>(batch)) - rate("steps", 1)) < 1e-12);
    RC_ASSERT(std::abs(rate("epochs", 0.25) - rate("steps", 1)) < 1e-12);
  }));
}

TEST(Schedule, RefusesWhatCannotServeTheRun) {
  expect_refusal("type = 'constant', warmup = 101",
                 "is 101 steps, longer than the run's 100 steps");
  expect_refusal("type = 'cosine', length = 900, unit = 'samples', warmup = 801",
                 "longer than the run's 800 samples");
  expect_refusal("type = 'cosine', warmup = 100", "nothing of the run's 100 steps");
  expect_refusal("type = 'cosine', warmup = 9, length = 5", "nothing of its 'length' of 5 steps");
  expect_refusal("type = 'linear', unit = 'epochs', hold = 10", "the run has only 10 epochs");
  expect_refusal("type = 'constant', unit = 'epochs'", "the run has no data", {.steps = 5});
  expect_refusal("type = 'cosine_restarts', periods = []", "at least one length");
  expect_refusal("type = 'cosin'", "did you mean 'cosine'");
  expect_factors("type = 'constant', warmup = 200, may_end_in_warmup = true", {50}, {0.25});
}

}  // namespace
}  // namespace lockstep
