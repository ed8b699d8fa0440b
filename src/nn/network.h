#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/tensor/value.h"

namespace lockstep {

/// A weight computed from parameters alone: weight norm, or merged or transposed weights.
///
/// Note [derived weights]. `value` is computed once an update and is a leaf of the autograd graph,
/// so it is what the reducer sees; `backward` runs once, on the reduced gradient. A parameter is
/// either a source of one derived weight or used in the graph directly, never both.
class DerivedWeight {
 public:
  virtual ~DerivedWeight() = default;

  /// Recomputes `value` from `sources`, in place where it can. Called without autograd.
  virtual void refresh() = 0;
  /// The gradient of each source, contiguous and in the source's shape, given that of `value`.
  /// It may overwrite `gradient` and return views of it. Called without autograd.
  virtual std::vector<at::Tensor> backward(const at::Tensor& gradient) = 0;

  std::string name;  ///< The name is unique in its network.
  std::vector<at::Tensor> sources;
  at::Tensor value;  ///< Contiguous; keeps its identity from the first `refresh` on.
};

/// Takes a float64 CPU tensor of one shape for each local micro-batch, and sums those of all ranks
/// in micro-batch order. It is collective: every rank makes the same calls in the same order.
using SumOverMicroBatches = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

/// All that the engine knows of a model. No call is collective, except through the function that
/// `initialize` is given.
class Network {
 public:
  virtual ~Network() = default;

  /// Lists the network's own contiguous tensors under PyTorch's names and shapes, tied ones once.
  /// They keep their identity: the engine updates them in place and sets `requires_grad`.
  virtual NamedTensors parameters() const = 0;
  /// State that is saved but not learned. A call in training mode may change these in place.
  virtual NamedTensors buffers() const { return {}; }
  /// Maps each further name of a tied tensor to the one under which it is listed.
  virtual std::map<std::string, std::string> aliases() const { return {}; }
  /// The network owns these. Whoever changes a parameter refreshes them before the next call.
  virtual std::vector<DerivedWeight*> derived_weights() const { return {}; }

  virtual void set_training(bool training) = 0;

  /// Whether `initialize` must see data before the first update. The engine remembers that it has.
  virtual bool initializes_from_data() const { return false; }
  /// Sets data-dependent parameters from the arguments of this rank's micro-batches (one or more)
  /// for `method`. Parameters named in `loaded` stay as they are. Called without autograd.
  virtual void initialize(const std::string& /*method*/, const std::vector<Values>& /*arguments*/,
                          const SumOverMicroBatches& /*sum*/,
                          const std::vector<std::string>& /*loaded*/) {}

  /// The names that `call` takes; the first is "forward".
  virtual std::vector<std::string> methods() const { return {"forward"}; }
  /// The names of a method's arguments, for recipes that pass some by name.
  virtual std::vector<std::string> argument_names(const std::string& /*method*/) const {
    return {};
  }
  /// Whether `call` instead takes those passed by name as a dict, after all the others.
  virtual bool takes_keywords() const { return false; }
  /// Wrong arguments or shapes throw `InputError`. Randomness comes from the default generator.
  virtual Values call(const std::string& method, const Values& arguments) = 0;
};

/// Refreshes every derived weight, and has each need a gradient if any of its sources does.
void refresh_derived_weights(const Network& network);

}  // namespace lockstep
