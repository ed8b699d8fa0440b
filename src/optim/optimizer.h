#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "config/registry.h"
#include "core/tensor/value.h"
#include "optim/gradient_check.h"
#include "optim/layer_decay.h"
#include "optim/rules.h"

namespace lockstep {

class SafetensorsFile;

/// Where an optimiser's state comes from.
enum class StateSource : uint8_t { kCheckpoint, kHandedOver };

/// One rank's part of an optimiser, whose state or work may be spread a parameter at a time.
struct OptimizerShard {
  std::vector<bool> holds;  ///< A flag for each parameter; empty if this rank holds all.
  SumOverRanks sum;
  int rank = 0;
  int ranks = 1;
  /// Collective, as `Communicator::broadcast_from_owners`. One rank needs none.
  std::function<void(const std::vector<at::Tensor>&, const std::vector<int>& owners)> broadcast;
};

/// Updates parameters, which it shares with their networks, in place. Only `prepare` and `step`
/// are collective, and only through the `OptimizerShard`.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// May precede `step`, with the same arguments, to do the part that needs other ranks. It changes
  /// no state, so a rank that loses another meanwhile can still save the last step.
  virtual void prepare(const std::vector<at::Tensor>& /*gradients*/,
                       const GradientCheck& /*check*/) {}

  /// Takes a contiguous gradient for each parameter, and may overwrite it. `factor`, from a
  /// schedule, multiplies every rate. A parameter whose gradient is undefined is left alone, and so
  /// is everything when `check` says to skip. A gradient that another rank holds is given as an
  /// empty tensor. A native optimiser never waits for a device.
  virtual void step(const std::vector<at::Tensor>& gradients, double factor,
                    const GradientCheck& check) = 0;

  /// Lists its own tensors, named PARAMETER.WHAT as in torch.optim. Those
  /// that another rank holds are on the meta device.
  virtual NamedTensors state() const = 0;
  /// What the file lacks, such as the state of a parameter that was frozen then, starts afresh. So
  /// does a learned value whose start the options have changed. State that is handed over must fit
  /// the optimiser, or it throws an `InputError`.
  virtual void load(const SafetensorsFile& file, StateSource source) = 0;

  /// Returns its present rate outside the groups, before any schedule. This and `learned` wait for
  /// the device.
  virtual double rate() const = 0;
  /// Lists the learned hyperparameters as "tower/LEVEL/NAME"; level 0 updates the weights.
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

/// An optimiser's type and options, and those of its hyperoptimisers.
class OptimizerType : public Component {
 public:
  /// An override of `declare` must call this one last.
  void declare(Options& options) override;
  void validate() override;

  /// A pattern that matches no parameter is an `InputError`.
  std::unique_ptr<Optimizer> build(const NamedTensors& parameters,
                                   const OptimizerShard& shard = {}) const;
  /// How many copies of the parameters its state takes.
  virtual int64_t state_copies() const;
  /// Only native optimisers can be sharded.
  virtual bool is_native() const { return true; }
  /// Whether it can be a tower's hyperoptimiser.
  virtual bool fits_tower() const { return true; }

  /// Returns the weight decay of the parameter, by its group and `no_decay`.
  double decay_of(const std::string& parameter) const;
  /// Returns the index of the first of `groups` that matches the parameter.
  std::optional<size_t> group_of(const std::string& parameter) const;

  /// The names in checkpoints of the arrays that it keeps; empty for those that it does not.
  virtual RuleState<std::string> array_names() const;
  /// Whether a hyperoptimiser learns this hyperparameter.
  bool learns(Hyper hyper) const;

  static const Registry<OptimizerType>& registry();

  RuleSettings settings;  ///< The decay, the scale and the count are not set here.
  std::array<std::string, kHyperCount> hyper_names = {"lr"};
  bool decoupled = false;
  double weight_decay = 0;
  double initial_square = 0;
  std::vector<std::string> no_decay;
  std::vector<ParameterGroup> groups;  ///< `validate` prepends a group for each of `rates`.
  std::optional<LayerDecay> layer_decay;
  std::shared_ptr<OptimizerType> tuned_by;
  std::map<std::string, std::vector<double>> bounds;
  /// Steps with ATen's operators on the CPU too, as on a GPU.
  bool use_aten = false;
  /// ATen's path works on about this many elements at once, which bounds its temporaries.
  int64_t run_elements = int64_t{1} << 24U;

 protected:
  virtual std::unique_ptr<Optimizer> make(const NamedTensors& parameters,
                                          const OptimizerShard& shard) const;
  /// Returns what `layer_decay` multiplies each parameter's rate by.
  std::vector<double> rate_factors(const NamedTensors& parameters) const;
  /// Declares `no_decay`, `groups` and `layer_decay`.
  void declare_groups(Options& options);

 private:
  void validate_groups();
  void validate_hyperoptimizer();

  std::map<std::string, double> rates_;
  int64_t height_ = 0;
  std::optional<std::vector<std::string>> learn_;
};

}  // namespace lockstep
