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

/// One network of a recipe, with its averaged copy. Nothing here is collective.
class ManagedNetwork {
 public:
  /// Builds it with random weights. Without `with_ema` it has one set, which serves every call.
  ManagedNetwork(const Recipe& recipe, const std::string& name, at::Device device, bool with_ema);

  Network& network() const { return *network_; }
  /// The averaged copy and its counter; null if there is none.
  const Network* averaged() const { return averaged_.get(); }
  const Ema* ema() const { return ema_ ? &*ema_ : nullptr; }
  /// Those that `freeze` does not name.
  const NamedTensors& trainable() const { return trainable_; }

  /// Loads what the recipe's `weights` say, and returns the keys loaded.
  std::vector<std::string> load_first_weights();
  /// After the weights were set from outside: refreshes derived ones, and restarts the average.
  void adopt_weights();
  /// After an optimiser's step, which `skip` may have cancelled.
  void follow_update(const at::Tensor& skip);
  /// Whether the trainable parameters get gradients.
  void set_learning(bool learning);

  /// It is in training mode only if `training`, and some phase trains it.
  Values call(const NetworkCall& call, const Values& arguments, bool training);
  /// Puts the arguments given by name into their positions.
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

using Networks = std::map<std::string, ManagedNetwork>;

/// Every network of the recipe, which must outlive them.
Networks build_networks(const Recipe& recipe, at::Device device, bool with_ema);

/// Gives gradients to the named networks' parameters, and to no others.
void learn_only(Networks& networks, const std::vector<std::string>& names);

/// The networks that the phase may call at that moment.
std::set<std::string> networks_called(const PhaseSpec& phase, StepInfo when);

}  // namespace lockstep
