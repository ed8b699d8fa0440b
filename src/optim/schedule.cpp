#include "optim/schedule.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

/// Any schedule may start with a warm-up, which reaches the full rate on its last step.
class WarmedSchedule : public Schedule {
 public:
  void declare(Options& options) override {
    options.add("warmup", warmup_, "Steps over which the rate rises linearly from zero.")
        .at_least(0);
  }
  double rate(double base, int64_t step) const final {
    const double warm =
        step < warmup_ ? static_cast<double>(step + 1) / static_cast<double>(warmup_) : 1;
    return base * warm * factor(step);
  }

 private:
  virtual double factor(int64_t /*step*/) const { return 1; }
  int64_t warmup_ = 0;
};

class StepSchedule final : public WarmedSchedule {
 public:
  void declare(Options& options) override {
    options.add("every", every_, "Steps between two drops.").required().at_least(1);
    options.add("factor", factor_, "Each drop multiplies the rate by this.").above(0);
    WarmedSchedule::declare(options);
  }

 private:
  double factor(int64_t step) const override {
    const int64_t drops = step / every_;
    return std::pow(factor_, drops);
  }
  int64_t every_ = 1;
  double factor_ = 0.1;
};

class MultiStepSchedule final : public WarmedSchedule {
 public:
  void declare(Options& options) override {
    options.add("milestones", milestones_, "The first steps at each lower rate.")
        .required()
        .at_least(0);
    options.add("factor", factor_, "Each drop multiplies the rate by this.").above(0);
    WarmedSchedule::declare(options);
  }

 private:
  double factor(int64_t step) const override {
    return std::pow(factor_, std::ranges::count_if(milestones_, [&](auto m) { return m <= step; }));
  }
  std::vector<int64_t> milestones_;
  double factor_ = 0.1;
};

}  // namespace

Registry<Schedule>& Schedule::registry() {
  static Registry<Schedule> types = [] {
    Registry<Schedule> all("schedule");
    all.add<WarmedSchedule>("constant", "Keeps the optimiser's rate.");
    all.add<StepSchedule>("step", "Drops the rate at regular intervals.");
    all.add<MultiStepSchedule>("multi_step", "Drops the rate at the listed steps.");
    return all;
  }();
  return types;
}

}  // namespace lockstep
