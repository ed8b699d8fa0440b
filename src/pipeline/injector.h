#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "config/registry.h"
#include "pipeline/context.h"
#include "pipeline/state.h"

namespace lockstep {

/// An injector or a loss. It declares what it uses, so that a recipe can be checked without a run.
class Operation : public Component {
 public:
  /// Lists the state keys that the operation reads at `step`.
  virtual std::vector<std::string> inputs(int64_t step) const = 0;
  /// Lists every network call that the operation may make.
  virtual std::vector<NetworkCall> calls() const { return {}; }
  /// Returns the number of steps after which the operation's inputs and their shapes repeat.
  virtual int64_t period() const { return 1; }
};

/// One step of a phase's data flow: reads keys of the state and writes others. It keeps nothing
/// between runs, works on its input's device, and throws `InputError` for a wrong shape.
class Injector : public Operation {
 public:
  virtual std::vector<std::string> outputs() const = 0;
  virtual void run(State& state, const Context& context) const = 0;

  /// Returns the sample rate that the injector expects of its audio, if it expects one.
  virtual std::optional<int64_t> sample_rate() const { return std::nullopt; }

  /// Says whether the injector needs statistics of the training data, such as a mean for each bin.
  /// The engine then measures them once, before step 0, and keeps them in the checkpoints.
  virtual bool needs_statistics() const { return false; }
  /// Returns float64 sums of a fixed shape over one micro-batch, as the state stands before `run`.
  virtual at::Tensor measure(const State& /*state*/) const { return {}; }
  /// Receives the total of `measure` over a fixed sample of the store, before the first `run`.
  /// `totals` gives that total for any injector of the recipe, by the name of its first output.
  virtual void set_statistics(const std::function<at::Tensor(const std::string&)>& /*totals*/) {}

  static const Registry<Injector>& registry();
};

/// Returns `keys` followed by `more`, as `inputs` and `outputs` often need.
inline std::vector<std::string> concat_keys(std::vector<std::string> keys,
                                            const std::vector<std::string>& more) {
  keys.insert(keys.end(), more.begin(), more.end());
  return keys;
}

}  // namespace lockstep
