#pragma once

// An optimiser's hyperparameters can be the parameters of a hyperoptimiser (`tuned_by`), and so on.
// See Note [hypergradients].

#include <numbers>

#include "optim/flat_state.h"

namespace lockstep {

/// Throws an `InputError` that names `option` if one of its patterns matches no parameter.
void require_matches(const char* option, const std::vector<std::string>& patterns,
                     const NamedTensors& parameters);

/// One hyperparameter. If it is learned, the hyperoptimiser moves its raw form, in float64: decay
/// rates through (tanh + 1) / 2 and epsilon through its logarithm, so that each stays in its range.
struct Hyperparameter {
  enum class Form : uint8_t { kPlain, kSquashed, kLogarithm };

  Hyperparameter(const OptimizerType& type, Hyper hyper, std::string name, double start,
                 at::Device device);

  double raw_of(double plain) const;
  /// Converts a raw number or tensor to the hyperparameter's value.
  template <class V>
  V value_of(const V& raw_value) const {
    using std::pow;
    using std::tanh;
    if (form == Form::kSquashed) return (tanh(raw_value) + 1) / 2;
    return form == Form::kLogarithm ? pow(10.0, raw_value) : raw_value;
  }
  /// Returns the derivative by the raw form, given that by the value.
  template <class V>
  V by_raw(const V& by_value, const V& value) const {
    if (form == Form::kSquashed) return by_value * (2 * value * (1 - value));
    return form == Form::kLogarithm ? by_value * (value * std::numbers::ln10) : by_value;
  }
  /// Returns the current value, and waits for the device to do so.
  double value() const { return learned ? value_of(raw.item<double>()) : start; }

  std::string name;
  double start;
  bool learned;
  Form form = Form::kPlain;
  std::array<double, 2> range = {-INFINITY, INFINITY};  ///< The bounds of the raw form.
  at::Tensor raw;
  at::Tensor saved_start;
};

/// Holds an optimiser's state, which is on its parameters' device. A subclass takes the steps.
class OptimizerBase : public Optimizer {
 public:
  NamedTensors state() const final;
  void load(const SafetensorsFile& file, StateSource source) final;
  double rate() const final { return hyperparameters_[kRate].value(); }
  std::map<std::string, double> learned() const final;
  /// Multiplies each parameter's rate by its factor. Call it before the first step.
  virtual void scale_rates(const std::vector<double>& factors);

 protected:
  using Build = std::unique_ptr<OptimizerBase> (*)(const OptimizerType&, const NamedTensors&,
                                                   const OptimizerShard&);
  struct ParameterSettings {
    std::string name;
    size_t rate_index = kRate;
    double rate_factor = 1;
    double l2 = 0;
    double decay = 0;
  };

  /// `build` makes the hyperoptimiser.
  OptimizerBase(const OptimizerType& type, const NamedTensors& parameters,
                const OptimizerShard& shard, Build build);

  RuleSettings settings_;
  FlatState flat_;
  SumOverRanks sum_;
  std::vector<Hyperparameter> hyperparameters_;  ///< Each `Hyper`, then the groups' rates.
  std::vector<ParameterSettings> parameters_;
  std::unique_ptr<OptimizerBase> hyperoptimizer_;
  /// A hyperoptimiser needs the last update's factor on the rate: float64 [parameters], NaN where
  /// it left the parameter alone.
  at::Tensor last_factors_;

 private:
  void assign_groups(const OptimizerType& type, const NamedTensors& parameters);
  void restart_changed_hyperparameters();
};

/// Makes an optimiser that steps with the CPU's loops, and reads scalars directly.
std::unique_ptr<OptimizerBase> cpu_optimizer(const OptimizerType& type,
                                             const NamedTensors& parameters,
                                             const OptimizerShard& shard);
/// Makes an optimiser that steps with ATen's operators, and never reads a value on the host.
std::unique_ptr<OptimizerBase> device_optimizer(const OptimizerType& type,
                                                const NamedTensors& parameters,
                                                const OptimizerShard& shard);
/// Makes whichever of the two suits the parameters' device.
std::unique_ptr<OptimizerBase> native_optimizer(const OptimizerType& type,
                                                const NamedTensors& parameters,
                                                const OptimizerShard& shard);

}  // namespace lockstep
