#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "config/registry.h"

namespace lockstep {

/// The least and the greatest value of a schedule.
struct ScalarRange {
  double low = 0;
  double high = 0;
};

/// A number as a pure function of the step.
class ScalarSchedule : public Component {
 public:
  virtual double at(int64_t step) const = 0;
  virtual ScalarRange range() const = 0;

  static const Registry<ScalarSchedule>& registry();
};

/// An option written as a number, or as a schedule such as { type = "linear_decay", ... }.
/// `Option`'s limits see only a plain number: check `range` in `validate` instead.
class Scalar {
 public:
  Scalar() = default;
  explicit Scalar(double constant) : constant_(constant) {}

  double at(int64_t step) const { return schedule_ ? schedule_->at(step) : constant_; }
  ScalarRange range() const;

  static std::string type_name() { return "number or schedule"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const;

 private:
  double constant_ = 0;
  std::shared_ptr<const ScalarSchedule> schedule_;
};

}  // namespace lockstep
