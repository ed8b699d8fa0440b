#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "optim/ema.h"
#include "recipe/recipe.h"

namespace lockstep {

class PythonNetwork;

/// One network of a recipe, with its EMA copy. Nothing here is collective.
class ManagedNetwork {
 public:
  /// Builds the network with random weights. Without `with_ema`, those serve every call.
  ManagedNetwork(const Recipe& recipe, const std::string& name, at::Device device, bool with_ema);

  Network& network() const { return *network_; }
  /// The network if it is Python's, and otherwise null.
  const PythonNetwork* python() const;
  /// The EMA copy of the network and its updater; null if there is none.
  const Network* averaged() const { return averaged_.get(); }
  const Ema* ema() const { return ema_ ? &*ema_ : nullptr; }
  /// The parameters that the recipe's `freeze` does not name.
  const NamedTensors& trainable() const { return trainable_; }

  /// Loads what the recipe's `weights` say, and returns the keys loaded.
  std::vector<std::string> load_first_weights();
  /// Refreshes the derived weights and restarts the EMA, after the weights were set from outside.
  void adopt_weights();
  /// Refreshes the derived weights after an optimiser step, and updates the EMA unless `skip`.
  void refresh_and_update_ema(const at::Tensor& skip);
  /// Sets `requires_grad` on the trainable parameters.
  void set_learning(bool learning);

  /// Uses the raw weights while `training`, and otherwise the delivered ones, which may be the EMA.
  /// The network is in training mode only if `training`, some phase trains it, and not `eval_mode`.
  Values call(const NetworkCall& call, const Values& arguments, bool training, bool eval_mode);
  /// Puts the arguments given by name where the network takes them.
  Values arrange(const std::string& method, Values arguments,
                 const std::map<std::string, Value>& named) const;

 private:
  Values call_copy(Network& network, const NetworkCall& call, const Values& arguments,
                   bool training) const;

  std::string name_;
  at::Device device_;
  std::optional<at::ScalarType> half_;
  const NetworkSpec* spec_;
  bool trained_;
  bool learning_ = true;
  bool average_changed_ = true;
  std::unique_ptr<Network> network_;
  std::unique_ptr<Network> averaged_;
  std::optional<Ema> ema_;
  NamedTensors trainable_;
};

/// Runs `action`, and puts `where`, a place in the recipe, before the text of its `InputError`.
template <class Action>
auto with_error_place(const std::string& where, const Action& action) {
  try {
    return action();
  } catch (const InputError& error) {
    fail_input("{}: {}", where, error.what());
  }
}

using Networks = std::map<std::string, ManagedNetwork>;

/// Builds every network of the recipe, which must outlive them.
Networks build_networks(const Recipe& recipe, at::Device device, bool with_ema);

/// Gives gradients to the named networks' parameters, and to no others.
void learn_only(Networks& networks, const std::vector<std::string>& names);

/// Returns the networks that the phase may call in the given step.
std::set<std::string> networks_called(const PhaseSpec& phase, StepInfo when);

}  // namespace lockstep
