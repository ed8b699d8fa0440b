#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <ranges>

namespace lockstep {
namespace {

/// Falls from 1 to 0 as `progress` goes from 0 to 1.
double half_cosine(double progress) {
  return (1 + std::cos(std::numbers::pi * progress)) / 2;
}

void declare_min_factor(Options& options, double& factor) {
  options.add("min_factor", factor, "The share of the optimiser's rate that the decay ends at.")
      .at_least(0)
      .at_most(1);
}

class ConstantSchedule final : public Schedule {
  double factor(double /*position*/) const override { return 1; }
};

class StepSchedule final : public Schedule {
 public:
  void declare(Options& options) override {
    options.add("every", every_, "The time between two drops.").required().above(0);
    options.add("factor", factor_, "Each drop multiplies the rate by this.").above(0);
    Schedule::declare(options);
  }

 private:
  double factor(double position) const override {
    return std::pow(factor_, std::floor(position / every_));
  }
  double every_ = 1;
  double factor_ = 0.1;
};

class MultiStepSchedule final : public Schedule {
 public:
  void declare(Options& options) override {
    options.add("milestones", milestones_, "When each lower rate begins, from the run's start.")
        .required()
        .at_least(0);
    options.add("factor", factor_, "Each drop multiplies the rate by this.").above(0);
    Schedule::declare(options);
  }

 private:
  double factor(double position) const override {
    const auto passed = [&](double milestone) { return milestone <= position; };
    return std::pow(factor_, std::ranges::count_if(milestones_, passed));
  }
  std::vector<double> milestones_;
  double factor_ = 0.1;
};

class HoldThenLinearSchedule final : public Schedule {
 public:
  void declare(Options& options) override {
    options.add("hold", hold_, "How long the full rate lasts after the warm-up.").at_least(0);
    options.add("decay", decay_, "How long the fall takes. By default the rest of the run.")
        .above(0);
    options.add("offset", offset_, "How much of the hold and the fall counts as already done.")
        .at_least(0);
    declare_min_factor(options, min_factor_);
    Schedule::declare(options);
  }

 private:
  double fall_begins() const { return warmup() + hold_ - offset_; }

  void check_fit() const override {
    if (decay_ || fall_begins() < run_length()) return;
    fail_option(hold_ > 0 ? "hold" : "warmup",
                "the rate would start to fall after {}, but the run has only {}; shorten this, or "
                "state 'decay'",
                in_units(fall_begins()), in_units(run_length()));
  }
  double factor(double position) const override {
    const double decay = decay_.value_or(run_length() - fall_begins());
    return std::lerp(1.0, min_factor_, std::clamp((position - fall_begins()) / decay, 0.0, 1.0));
  }

  double hold_ = 0;
  std::optional<double> decay_;
  double offset_ = 0;
  double min_factor_ = 0;
};

class CosineSchedule final : public Schedule {
 public:
  void declare(Options& options) override {
    options
        .add("length", length_,
             "When the minimum is reached, warm-up included. By default at the run's end.")
        .above(0);
    declare_min_factor(options, min_factor_);
    Schedule::declare(options);
  }

 private:
  double length() const { return length_.value_or(run_length()); }

  void check_fit() const override {
    if (warmup() < length()) return;
    fail_option("warmup", "is {}, which leaves the cosine nothing of {} {}; shorten it",
                in_units(warmup()), length_ ? "its 'length' of" : "the run's", in_units(length()));
  }
  double factor(double position) const override {
    const double progress = std::clamp((position - warmup()) / (length() - warmup()), 0.0, 1.0);
    return std::lerp(min_factor_, 1.0, half_cosine(progress));
  }

  std::optional<double> length_;
  double min_factor_ = 0;
};

class WarmupStableDecaySchedule final : public Schedule {
 public:
  void declare(Options& options) override {
    options
        .add("cooldown", cooldown_, "How long the final fall takes. By default a fifth of the run.")
        .above(0);
    options.add("shape", shape_, "How the rate falls as t goes from 0 to 1; \"sqrt\" is 1 - √t.")
        .one_of({"sqrt", "linear", "cosine"});
    declare_min_factor(options, min_factor_);
    Schedule::declare(options);
  }

  std::optional<int64_t> steps_before_cooldown() const override {
    return steps_until(cooldown_begins());
  }

 private:
  double cooldown() const { return cooldown_.value_or(run_length() / 5); }
  double cooldown_begins() const { return run_length() - cooldown(); }

  void check_fit() const override {
    if (warmup() <= cooldown_begins()) return;
    fail_option(cooldown_ ? "cooldown" : "warmup",
                "the warm-up of {} and the cooldown of {} overlap in a run of {}; shorten one",
                in_units(warmup()), in_units(cooldown()), in_units(run_length()));
  }
  double factor(double position) const override {
    const double t = std::clamp((position - cooldown_begins()) / cooldown(), 0.0, 1.0);
    if (shape_ == "cosine") return std::lerp(min_factor_, 1.0, half_cosine(t));
    return std::lerp(1.0, min_factor_, shape_ == "sqrt" ? std::sqrt(t) : t);
  }

  std::optional<double> cooldown_;
  std::string shape_ = "sqrt";
  double min_factor_ = 0;
};

class CosineRestartsSchedule final : public Schedule {
 public:
  void declare(Options& options) override {
    options.add("periods", periods_, "The length of each cycle; the first follows the warm-up.")
        .required()
        .above(0);
    options.add("growth", growth_, "Each further cycle is this many times as long as the last.")
        .at_least(1);
    options
        .add("peaks", peaks_,
             "The share of the optimiser's rate that each cycle starts at; the last one repeats.")
        .above(0);
    declare_min_factor(options, min_factor_);
    Schedule::declare(options);
  }
  void validate() override {
    if (periods_.empty()) fail_option("periods", "must list at least one length, but is empty");
    if (peaks_.empty()) fail_option("peaks", "must list at least one share, but is empty");
    if (const double lowest = std::ranges::min(peaks_); lowest < min_factor_) {
      fail_option("peaks", "must be at least 'min_factor' ({}), but has {}", min_factor_, lowest);
    }
  }

 private:
  double factor(double position) const override {
    double within = std::max(position - warmup(), 0.0);
    double period = periods_.front();
    size_t cycle = 0;
    while (within >= period) {
      const bool repeats = growth_ == 1 && cycle + 1 >= std::max(periods_.size(), peaks_.size());
      within = repeats ? std::fmod(within, period) : within - period;
      ++cycle;
      period = cycle < periods_.size() ? periods_[cycle] : period * growth_;
    }
    const double peak = peaks_[std::min(cycle, peaks_.size() - 1)];
    return std::lerp(min_factor_, peak, half_cosine(within / period));
  }

  std::vector<double> periods_;
  double growth_ = 1;
  std::vector<double> peaks_ = {1};
  double min_factor_ = 0;
};

class PlateauSchedule final : public Schedule {
 public:
  void declare(Options& options) override {
    options.add("metric", metric_, "A key of the validation lines in metrics.jsonl.");
    options
        .add("mode", mode_,
             "Whether its least or greatest value is best; by default as suits the metric.")
        .one_of({"min", "max"});
    options.add("factor", factor_, "Each drop multiplies the rate by this.").above(0).below(1);
    options.add("patience", patience_, "How many validations without a gain pass before a drop.")
        .at_least(0);
    options.add("threshold", threshold_, "A gain must exceed this share of the best value's size.")
        .at_least(0);
    options.add("cooldown", cooldown_, "How many validations after a drop are not counted.")
        .at_least(0);
    declare_min_factor(options, min_factor_);
    Schedule::declare(options);
  }

  std::optional<std::string> metric() const override { return metric_; }

  void settle_mode(const std::function<std::string(const std::string&)>& mode_of) override {
    if (!mode_) mode_ = mode_of(metric_);
  }

  void follow(double value, PlateauState& state) const override {
    // The threshold scales with the best value's magnitude, since a likelihood can be negative.
    const double sign = mode_.value_or(usual_mode_of(metric_)) == "min" ? 1 : -1;
    const bool gain =
        std::isfinite(value) &&
        (!state.best || sign * (*state.best - value) > threshold_ * std::abs(*state.best));
    if (gain) state.best = value;
    state.stale = gain || state.resting > 0 ? 0 : state.stale + 1;
    if (state.resting > 0) --state.resting;
    if (state.stale <= patience_) return;
    state = {std::max(state.factor * factor_, min_factor_), state.best, 0, cooldown_};
  }

 private:
  double factor(double /*position*/) const override { return 1; }

  std::string metric_ = "validation/loss";
  std::optional<std::string> mode_;
  double factor_ = 0.1;
  int64_t patience_ = 10;
  double threshold_ = 1e-4;
  int64_t cooldown_ = 0;
  double min_factor_ = 0;
};

}  // namespace

void Schedule::declare(Options& options) {
  options.add("unit", unit_, "What every length of this schedule counts.")
      .one_of({"steps", "samples", "epochs"});
  options.add("warmup", warmup_, "How long the rate takes to rise linearly at the start.")
      .at_least(0);
  options.add("start_factor", start_factor_, "The share of the rate that the warm-up starts from.")
      .at_least(0)
      .at_most(1);
  options
      .add("may_end_in_warmup", may_end_in_warmup_,
           "Allows a run that is shorter than the warm-up, such as a trial.")
      .on_resume(OnResume::kFree);
}

void Schedule::fit(const RunShape& run) {
  if (unit_ == "epochs" && run.epoch_items.value_or(0) < 1) {
    fail_option("unit", R"(is "epochs", but the run has no data; count "steps" or "samples")");
  }
  run_ = run;
  if (warmup_ > run_length() && !may_end_in_warmup_) {
    fail_option("warmup",
                "is {}, longer than the run's {}, so the rate would never reach its full value; "
                "shorten it or raise run.steps (to try only the first steps, use --stop-at)",
                in_units(warmup_), in_units(run_length()));
  }
  check_fit();
}

double Schedule::rate(double base, int64_t step) const {
  const double position = position_of(step);
  const double warm = position < warmup_ ? std::lerp(start_factor_, 1.0, position / warmup_) : 1;
  return base * warm * factor(position);
}

double Schedule::share_in_run_of(int64_t steps, int64_t step) {
  std::swap(run_.steps, steps);
  const double share = rate(1, step);
  run_.steps = steps;
  return share;
}

std::string Schedule::in_units(double length) const {
  return fmt::format("{:.12g} {}", length, unit_.substr(0, unit_.size() - (length == 1 ? 1 : 0)));
}

double Schedule::position_of(int64_t step) const {
  if (unit_ == "steps") return static_cast<double>(step);
  const double samples = static_cast<double>(step) * static_cast<double>(run_.batch);
  return unit_ == "samples" ? samples : samples / static_cast<double>(run_.epoch_items.value_or(1));
}

int64_t Schedule::steps_until(double position) const {
  const auto steps = std::views::iota(int64_t{0}, run_.steps);
  const auto has_begun = [&](int64_t step) { return position_of(step) <= position; };
  return std::ranges::partition_point(steps, has_begun) - steps.begin();
}

const Registry<Schedule>& Schedule::registry() {
  static const Registry<Schedule> types = [] {
    Registry<Schedule> all("schedule");
    all.add<ConstantSchedule>("constant", "Keeps the optimiser's rate.");
    all.add<StepSchedule>("step", "Drops the rate at regular intervals.");
    all.add<MultiStepSchedule>("multi_step", "Drops the rate at the listed times.");
    all.add<HoldThenLinearSchedule>(
        "linear", "Holds the rate, lowers it along a line, and then stays at the minimum.");
    all.add<CosineSchedule>("cosine",
                            "Lowers the rate along half a cosine, and then stays at the minimum.");
    all.add<CosineRestartsSchedule>("cosine_restarts",
                                    "Repeats half cosines (Loshchilov and Hutter, 2017).");
    all.add<WarmupStableDecaySchedule>(
        "wsd",
        "Warm-up, stable, decay (Hägele et al., 2024): holds the rate until a cooldown ends the "
        "run. The checkpoint before the cooldown is kept, so that a longer run can start there.");
    all.add<PlateauSchedule>("plateau",
                             "Drops the rate when a validation metric has stopped improving.");
    return all;
  }();
  return types;
}

}  // namespace lockstep
