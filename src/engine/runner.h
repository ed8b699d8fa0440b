#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/counts.h"
#include "engine/networks.h"
#include "engine/observers.h"
#include "loader/dataset.h"
#include "pipeline/padding_tracer.h"

namespace lockstep {

/// The settings of one micro-batch's forward pass through injectors and losses.
struct Pass {
  StepInfo when;
  /// Every random draw follows from this key, the phase and the injector's or loss's name.
  Key key;
  int64_t samples = 1;
  /// Keeps every network in eval mode, so that no buffer changes. It does not select EMA weights.
  bool eval_networks = false;
  int64_t full_samples = 0;  ///< The size of a full micro-batch, if this one may be smaller.
  std::span<const std::string> items;  ///< The samples' names, for error messages.
  PassObserver* observer = nullptr;
  /// Leaves out the losses over the whole batch, which otherwise take the micro-batch for it.
  bool is_part_of_batch = false;
};

/// Returns the settings with which training runs micro-batch `number` of a step. `batch` must
/// outlive them.
Pass training_pass(const RunOptions& run, int64_t step, int64_t number, const MicroBatch& batch);

/// What one micro-batch's forward pass through a phase gives, beside the keys of its state.
struct PhaseResult {
  struct Reported {
    std::string name;
    Term term;
    bool is_of_batch = false;  ///< Whether it is of the whole batch, and not of this micro-batch.
  };

  LossTerms losses;
  at::Tensor total;  ///< The weighted sum of the losses; undefined if none has a weight.
  /// The reported metrics as "PHASE/NAME", then the unweighted losses as "PHASE/loss/NAME";
  /// detached.
  std::vector<Reported> metrics;
  /// Each message ends the run with an `InputError` if its boolean, on the device, is true.
  std::vector<std::pair<at::Tensor, std::string>> refusals;

  /// Frees the autograd graph, and keeps the values that are logged.
  void detach() {
    losses.clear();
    if (total.defined()) total = total.detach();
  }
};

/// Runs injectors and losses on one micro-batch at a time, the same for training, validation,
/// checking and inference. An error is given the recipe's line. Nothing here is collective.
/// An `InputError` means that the recipe or the data is wrong. Lack of memory stays a
/// `c10::OutOfMemoryError` or a `std::bad_alloc`. It is not thread-safe, and must outlive the
/// states that it has run on.
class Runner {
 public:
  Runner(Networks& networks, at::Device device, at::ScalarType type);

  /// Moves a micro-batch to the device, and casts its floating-point tensors to the run's type.
  State state_of(const MicroBatch& batch) const;
  /// Moves several micro-batches. Pinned tensors are copied while the device does earlier work.
  std::vector<State> states_of(std::span<const MicroBatch> batches) const;
  at::Tensor to_device(const at::Tensor& tensor) const;

  /// Runs the injectors from `begin` to `end` whose conditions hold. `scope` names their phase.
  /// Their metrics and refusals are appended to `result`, if there is one.
  void inject(const std::string& scope, const std::vector<InjectorSpec>& specs, State& state,
              const Pass& pass, size_t begin = 0, size_t end = SIZE_MAX,
              PhaseResult* result = nullptr) const;
  /// Runs the phase's injectors and losses, but does not add the losses up.
  PhaseResult run_losses(const PhaseSpec& phase, State& state, const Pass& pass) const;
  /// Runs only the losses over the whole batch, on a state that holds their keys for all of it.
  PhaseResult run_batch_losses(const PhaseSpec& phase, const State& state, const Pass& pass) const;
  /// Sets the result's total from its losses, and appends each loss to its metrics.
  static void add_losses(const PhaseSpec& phase, const Pass& pass, PhaseResult& result);
  /// Calls `run_losses` and `add_losses`, for a micro-batch that is not weighed against others.
  PhaseResult run_phase(const PhaseSpec& phase, State& state, const Pass& pass) const;
  /// Returns the counts of those `losses` whose conditions hold. It runs only the injectors that
  /// they depend on, without gradients.
  LossCounts count_losses(const PhaseSpec& phase, const std::set<size_t>& losses, State state,
                          const Pass& pass) const;

 private:
  template <class Action>
  void run_entry(const RecipeEntry& entry, const Operation& operation, const State& state,
                 StepInfo when, const Action& action) const;
  void run_loss(const PhaseSpec& phase, size_t number, const State& state, const Pass& pass,
                PhaseResult& result) const;
  Context context_for(const std::string& scope, Key key, const Pass& pass,
                      PhaseResult* result = nullptr) const;
  void defer_padding(const InjectorSpec& spec, const State& inputs, State& state,
                     const Pass& pass) const;
  Paddings trace_padding(const std::string& maker, const std::string& name, const State& inputs,
                         const Value& result, StepInfo when,
                         const std::function<Value(State&, const Context&)>& run) const;

  Networks& networks_;
  at::Device device_;
  at::ScalarType type_;
  // What is remembered here saves time or explains an error, and changes no result.
  mutable PaddingTracer tracer_;
  mutable std::set<const RecipeEntry*> worked_;
};

/// Drops all but `keys` and their KEY_length, and detaches those, as a later phase must see them.
void keep_detached(State& state, const std::set<std::string>& keys);

}  // namespace lockstep
