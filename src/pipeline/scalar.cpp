#include "pipeline/scalar.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep {
namespace {

class FixedScalar final : public ScalarSchedule {
 public:
  void declare(Options& o) override { o.add("weight", weight_, "The value.").required(); }
  double at(int64_t /*step*/) const override { return weight_; }
  ScalarRange range() const override { return {weight_, weight_}; }

 private:
  double weight_ = 0;
};

class LinearScalar final : public ScalarSchedule {
 public:
  void declare(Options& o) override {
    o.add("initial_weight", first_, "The value up to `start_step`.").required();
    o.add("lower_bound", last_, "The final value, which may also lie above the first.").required();
    o.add("steps", steps_, "How many steps the ramp takes.").required().at_least(1);
    o.add("start_step", start_, "The step at which the ramp starts.").at_least(0);
  }
  double at(int64_t step) const override {
    const double fraction = static_cast<double>(step - start_) / static_cast<double>(steps_);
    return std::lerp(first_, last_, std::clamp(fraction, 0.0, 1.0));
  }
  ScalarRange range() const override { return {std::min(first_, last_), std::max(first_, last_)}; }

 private:
  double first_ = 0;
  double last_ = 0;
  int64_t steps_ = 1;
  int64_t start_ = 0;
};

class SinusoidalScalar final : public ScalarSchedule {
 public:
  void declare(Options& o) override {
    o.add("upper_weight", upper_, "The value up to `start_step` and after each period.").required();
    o.add("lower_weight", lower_, "The value in the middle of each period.").required();
    o.add("period", period_, "The steps in one cycle.").required().above(0);
    o.add("start_step", start_, "The step at which the first cycle starts.").at_least(0);
  }
  double at(int64_t step) const override {
    if (step < start_) return upper_;
    const double turns = std::fmod(static_cast<double>(step - start_), period_) / period_;
    return std::lerp(lower_, upper_, (1 + std::cos(2 * std::numbers::pi * turns)) / 2);
  }
  ScalarRange range() const override {
    return {std::min(lower_, upper_), std::max(lower_, upper_)};
  }

 private:
  double upper_ = 0;
  double lower_ = 0;
  double period_ = 1;
  int64_t start_ = 0;
};

}  // namespace

const Registry<ScalarSchedule>& ScalarSchedule::registry() {
  static const Registry<ScalarSchedule> types = [] {
    Registry<ScalarSchedule> all("scalar schedule");
    all.add<FixedScalar>("fixed", "The same value at every step.");
    all.add<LinearScalar>("linear_decay", "A straight ramp, down or up, between two values.");
    all.add<SinusoidalScalar>("sinusoidal", "A cosine wave between two values.");
    return all;
  }();
  return types;
}

ScalarRange Scalar::range() const {
  return schedule_ ? schedule_->range() : ScalarRange{constant_, constant_};
}

void Scalar::read(Node& node, const Place& place) {
  if (node.as<Node::Table>() != nullptr) {
    schedule_ = ScalarSchedule::registry().read(node, place);
    return;
  }
  if (node.as<double>() == nullptr && node.as<int64_t>() == nullptr) {
    fail_type(node, "a number, or a schedule such as { type = \"linear_decay\", ... }");
  }
  schedule_.reset();
  OptionType<double>::read(node, place, constant_);
}

std::optional<Node> Scalar::show() const {
  return schedule_ ? std::nullopt : std::optional(Node(constant_));
}

}  // namespace lockstep
