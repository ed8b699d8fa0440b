#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "config/registry.h"
#include "core/tensor/value.h"
#include "optim/gradient_check.h"
#include "optim/rules.h"

namespace lockstep {

/// One rank's part of an optimiser whose state is spread over the ranks, a parameter at a time.
struct OptimizerShard {
  std::vector<bool> holds;  ///< One a parameter; empty if this rank holds all.
  SumOverRanks sum;
};

/// Updates parameters, which it shares with their networks, in place. Only `step` is collective,
/// and only through the `OptimizerShard`.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// One contiguous gradient a parameter, which it may overwrite. `factor`, from a schedule,
  /// multiplies every rate. A parameter whose gradient is undefined is left alone, and so is
  /// everything when the gate says to skip. A gradient that another rank holds is given as an empty
  /// tensor. It never waits for a device.
  virtual void step(const std::vector<at::Tensor>& gradients, double factor,
                    const GradientCheck& check) = 0;

  /// Its own tensors, named PARAMETER.WHAT as in torch.optim. Loading writes into them. Those that
  /// another rank holds are on the meta device.
  virtual NamedTensors state() const = 0;
  /// Call it after loading. A learned value whose start the options have changed starts again.
  virtual void finish_loading() = 0;

  /// Its present rate outside the groups, before any schedule. This and `learned` wait for the
  /// device.
  virtual double rate() const = 0;
  /// What its tower has learned, as "tower/LEVEL/NAME"; level 0 updates the weights.
  virtual std::map<std::string, double> learned() const = 0;
};

/// Parameters with a rate or a weight decay of their own.
struct ParameterGroup {
  std::string name;
  std::vector<std::string> match;
  std::optional<double> lr;
  std::optional<double> weight_decay;

  void declare(Options& options);
};

/// An optimiser's type and options, and those of the tower above it.
class OptimizerType : public Component {
 public:
  /// An override calls this last.
  void declare(Options& options) override;
  void validate() override;

  /// A pattern that matches no parameter is an `InputError`.
  std::unique_ptr<Optimizer> build(const NamedTensors& parameters,
                                   const OptimizerShard& share = {}) const;
  /// How many copies of the parameters its state takes.
  int64_t state_copies() const;

  /// The names in checkpoints of the arrays that it keeps; empty for those that it does not.
  RuleState<std::string> array_names() const;
  /// Whether a tower learns that hyperparameter.
  bool learns(Hyper hyper) const;

  static Registry<OptimizerType>& registry();

  RuleSettings settings;  ///< But for the decay, the scale and the count.
  std::array<std::string, kHyperCount> hyper_names = {"lr"};
  bool decoupled = false;
  double weight_decay = 0;
  double initial_square = 0;
  std::vector<std::string> no_decay;
  std::vector<ParameterGroup> groups;  ///< Once validated, with one for each of `rates` first.
  std::shared_ptr<OptimizerType> tuned_by;
  std::map<std::string, std::vector<double>> bounds;
  /// Takes the path of other devices on the CPU too, so that it can be tested there.
  bool use_aten = false;
  /// That path works on about this many elements at once, which bounds its temporaries.
  int64_t run_elements = int64_t{1} << 24U;

 private:
  void validate_groups();
  void validate_tower();

  std::map<std::string, double> rates_;
  int64_t height_ = 0;
  std::optional<std::vector<std::string>> learn_;
};

}  // namespace lockstep
