#pragma once

// An optimiser is one level of a tower: its hyperparameters are the parameters of the level above.
// See Note [closed-form towers].

#include <numbers>

#include "optim/flat_state.h"

namespace lockstep {

/// One hyperparameter. If it is learned, the level above moves its raw form, in float64: decay
/// rates through (tanh + 1) / 2 and epsilon through its logarithm, so that each stays in its range.
struct Knob {
  enum class Form : uint8_t { kPlain, kSquashed, kLogarithm };

  Knob(const OptimizerType& type, Hyper hyper, std::string its_name, double its_start,
       at::Device device);

  double raw_of(double plain) const;
  /// For a number or a tensor.
  template <class V>
  V value_of(const V& its_raw) const {
    using std::pow;
    using std::tanh;
    if (form == Form::kSquashed) return (tanh(its_raw) + 1) / 2;
    return form == Form::kLogarithm ? pow(10.0, its_raw) : its_raw;
  }
  /// The derivative by the raw form, given that by the value.
  template <class V>
  V by_raw(const V& by_value, const V& value) const {
    if (form == Form::kSquashed) return by_value * (2 * value * (1 - value));
    return form == Form::kLogarithm ? by_value * (value * std::numbers::ln10) : by_value;
  }
  /// Waits for the device.
  double value() const { return learned ? value_of(raw.item<double>()) : start; }

  std::string name;
  double start;
  bool learned;
  Form form = Form::kPlain;
  std::array<double, 2> range = {-INFINITY, INFINITY};  ///< Of the raw form.
  at::Tensor raw;
  at::Tensor saved_start;
};

/// A level's state, which is on its parameters' device. A subclass takes the steps.
class Level : public Optimizer {
 public:
  NamedTensors state() const final;
  void finish_loading() final;
  double rate() const final { return knobs_[kRate].value(); }
  std::map<std::string, double> learned() const final;

 protected:
  using Build = std::unique_ptr<Level> (*)(const OptimizerType&, const NamedTensors&,
                                           const OptimizerShard&);
  struct Member {
    std::string name;
    size_t rate_knob = kRate;
    double l2 = 0;
    double decay = 0;
  };

  /// `build` makes the level above.
  Level(const OptimizerType& type, const NamedTensors& parameters, const OptimizerShard& share,
        Build build);

  RuleSettings settings_;
  FlatState flat_;
  SumOverRanks sum_;
  std::vector<Knob> knobs_;  ///< One a `Hyper`, then the groups' rates.
  std::vector<Member> members_;
  std::unique_ptr<Level> tuner_;
  /// With a tuner, float64 [members]: the schedule's factor in the last update; NaN if that left
  /// the parameter alone.
  at::Tensor last_factors_;

 private:
  void assign_groups(const OptimizerType& type, const NamedTensors& parameters);
};

/// Steps with the CPU's kernels, and reads every scalar where it lies.
std::unique_ptr<Level> host_level(const OptimizerType& type, const NamedTensors& parameters,
                                  const OptimizerShard& share);
/// Steps with ATen's operators, and reads nothing: the gate and the tower act as tensors.
std::unique_ptr<Level> device_level(const OptimizerType& type, const NamedTensors& parameters,
                                    const OptimizerShard& share);

}  // namespace lockstep
