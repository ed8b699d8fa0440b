#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "config/registry.h"
#include "pipeline/context.h"
#include "pipeline/state.h"

namespace lockstep {

/// What injectors and losses share: they say what they use, so that a recipe can be checked
/// without being run.
class Operation : public Component {
 public:
  /// The state keys that it reads at `step`.
  virtual std::vector<std::string> inputs(int64_t step) const = 0;
  /// Every call that it may make.
  virtual std::vector<NetworkCall> calls() const { return {}; }
  /// Its inputs and their shapes repeat with this many steps.
  virtual int64_t period() const { return 1; }
};

/// One step of a phase's data flow: reads keys of the state and writes others. It keeps nothing
/// between runs, works on its input's device, and throws `InputError` for a wrong shape.
class Injector : public Operation {
 public:
  virtual std::vector<std::string> outputs() const = 0;
  virtual void run(State& state, const Context& context) const = 0;

  /// The rate that it expects its audio to have, if it has one.
  virtual std::optional<int64_t> sample_rate() const { return std::nullopt; }

  /// Whether it needs statistics of the training data, such as a mean for each frequency bin.
  /// The engine then measures them once, before step 0, and keeps them in the checkpoints.
  virtual bool needs_statistics() const { return false; }
  /// Sums (float64, any fixed shape) over one micro-batch, as the state stands before `run`.
  virtual at::Tensor measure(const State& /*state*/) const { return {}; }
  /// Receives the total of `measure` over a fixed sample of the store, before the first `run`.
  /// `totals` gives that total for any injector of the recipe, by the name of its first output.
  virtual void set_statistics(const std::function<at::Tensor(const std::string&)>& /*totals*/) {}

  static Registry<Injector>& registry();
};

}  // namespace lockstep
