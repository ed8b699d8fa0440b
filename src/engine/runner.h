#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/counts.h"
#include "engine/networks.h"
#include "loader/dataset.h"
#include "pipeline/padding_tracer.h"

namespace lockstep {

/// One micro-batch's trip through injectors and losses. The functions may be empty.
struct Pass {
  StepInfo when;
  /// Every draw follows from this, the phase and the injector's or loss's name.
  Key key;
  int64_t samples = 1;
  /// Keeps every network in eval mode, so that no buffer changes.
  bool eval_networks = false;
  /// As in `Context`.
  int64_t full_samples = 0;
  std::span<const std::string> items;

  /// Each loss before its weight, as "PHASE/loss/NAME"; detached.
  std::function<void(const std::string& name, const at::Tensor& value)> on_metric;
  /// What is reported, as "PHASE/NAME"; detached.
  std::function<void(const std::string& name, const Term& term)> on_report;
  std::function<void(const at::Tensor& wrong, const std::string& message)> refuse_if;
  std::function<void(const InjectorSpec&, const State&)> after_injector;
  std::function<void(const NetworkCall&, const Values& arguments)> before_call;
};

/// Runs injectors and losses on one micro-batch at a time, the same for training, validation,
/// checking and inference. An error is given the recipe's line. Nothing here is collective.
/// An `InputError` means that the recipe or the data is wrong. Lack of memory stays a
/// `c10::OutOfMemoryError` or a `std::bad_alloc`. One thread at a time. It must outlive its states.
class Runner {
 public:
  Runner(Networks& networks, at::Device device, at::ScalarType type);

  /// On the device, floating-point tensors in the run's type.
  State state_of(const MicroBatch& batch) const;
  /// The same. Pinned tensors are copied while the device goes on with its earlier work.
  std::vector<State> states_of(std::span<const MicroBatch> batches) const;
  at::Tensor to_device(const at::Tensor& tensor) const;

  /// Runs the injectors numbered `begin` to `end` whose gates are open. `scope` names their phase.
  void inject(const std::string& scope, const std::vector<InjectorSpec>& specs, State& state,
              const Pass& pass, size_t begin = 0, size_t end = SIZE_MAX) const;
  /// Runs the phase's injectors, and gives the terms of its open losses.
  LossTerms run_losses(const PhaseSpec& phase, State& state, const Pass& pass) const;
  /// The weighted total of those terms; undefined if there are none.
  static at::Tensor add_losses(const PhaseSpec& phase, const LossTerms& losses, const Pass& pass);
  /// `add_losses` of `run_losses`, for a micro-batch that stands alone.
  at::Tensor run_phase(const PhaseSpec& phase, State& state, const Pass& pass) const;
  /// The counts of the open ones among `losses`. It runs only the injectors that they depend on,
  /// without gradients.
  LossCounts count_losses(const PhaseSpec& phase, const std::set<size_t>& losses, State state,
                          const Pass& pass) const;

 private:
  template <class Action>
  void run_entry(const RecipeEntry& entry, const Operation& operation, const State& state,
                 StepInfo when, const Action& action) const;
  Context context_for(const std::string& scope, Key key, const Pass& pass) const;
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

/// Drops all but `keys` and their KEY_length, and detaches those: the state as a later phase sees
/// it.
void keep_detached(State& state, const std::set<std::string>& keys);

}  // namespace lockstep
