#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "config/registry.h"
#include "optim/plateau.h"

namespace lockstep {

/// Returns "max" for the built-in metrics that rise as a network learns, and otherwise "min".
inline std::string usual_mode_of(const std::string& metric) {
  return metric.ends_with("accuracy") || metric.ends_with("psnr") ? "max" : "min";
}

/// What turns a step into samples and epochs, and what a schedule's length defaults to.
struct RunShape {
  int64_t steps = 1;
  int64_t batch = 1;
  std::optional<int64_t> epoch_items;  ///< Absent in a run without data.
};

/// Scales an optimiser's rate. A pure function of the step, so there is nothing to checkpoint.
/// Every type counts in one `unit`, and may start with a warm-up.
class Schedule : public Component {
 public:
  /// An override of `declare` must call this one last.
  void declare(Options& options) override;

  /// Call it before `rate`. Throws an `OptionError` if the schedule cannot serve such a run.
  void fit(const RunShape& run);
  /// The rate at `step`, counted from 0, of an optimiser whose own rate is `base`.
  double rate(double base, int64_t step) const;

  /// The share of the rate at `step` if the run had `steps` steps. It leaves the schedule as it is.
  double share_in_run_of(int64_t steps, int64_t step);

  /// The most steps after which no cooldown has begun, so that a longer run can go on from there.
  virtual std::optional<int64_t> steps_before_cooldown() const { return std::nullopt; }

  /// The validation metric that it follows, if it is a plateau schedule. The rate is then
  /// multiplied by the factor of a `PlateauState`, which `follow` moves after each validation.
  virtual std::optional<std::string> metric() const { return std::nullopt; }
  virtual void follow(double /*value*/, PlateauState& /*state*/) const {}
  /// A plateau schedule that states no mode asks `mode_of` for that of its metric.
  virtual void settle_mode(const std::function<std::string(const std::string&)>& /*mode_of*/) {}

  static const Registry<Schedule>& registry();

 protected:
  /// The share of the rate at `position`, in units from the run's start, apart from the warm-up.
  virtual double factor(double position) const = 0;
  /// Checks what depends on `run_length`.
  virtual void check_fit() const {}

  double warmup() const { return warmup_; }
  double run_length() const { return position_of(run_.steps); }
  /// The number of steps that begin at or before `position`.
  int64_t steps_until(double position) const;
  /// Formats a length for messages, such as "100 steps".
  std::string in_units(double length) const;

 private:
  double position_of(int64_t step) const;

  std::string unit_ = "steps";
  double warmup_ = 0;
  double start_factor_ = 0;
  bool may_end_in_warmup_ = false;
  RunShape run_;
};

}  // namespace lockstep
