// This file holds the training step. `advance` is all of it, and the rest are its parts in order.
#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "core/tensor/noise.h"
#include "engine/engine.h"
#include "recipe/flow.h"
#include "run/saver.h"

namespace lockstep {

void Engine::advance(const std::vector<MicroBatch>& batches, Saver* saver, StepObserver* observer) {
  pending_.begin_step(progress_.step, batches);
  for (const MicroBatch& batch : batches) pending_.add_padding(recipe_.data, batch);
  Step step{{progress_.step, true}, batches, runner_.states_of(batches), saver, observer};
  for (const PhaseSpec& phase : recipe_.phases) {
    if (!phase.condition.holds_at(step.when)) continue;
    RECORD_USER_SCOPE(phase.name);
    learn_only(networks_, phase.trains);
    if (!progress_.uninitialized.empty()) initialize_from_data(phase, step);
    PhaseBuffers buffers(training_buffers(phase, step.when));

    std::vector<Outcome> outcomes = accumulate_gradients(phase, step, buffers);
    if (weightings_.at(phase.name).find_uneven_losses()) {  // This is rare: see Note [counts].
      if (PhaseOptimizer* optimizer = optimizer_of(phase)) optimizer->drop_gradients();
      outcomes = accumulate_gradients(phase, step, buffers);
    }
    record(phase, std::move(outcomes), step);

    const at::Tensor skipped = update_weights(phase, step);
    buffers.commit(comm_, skipped);
    for (const std::string& name : phase.trains) networks_.at(name).refresh_and_update_ema(skipped);
  }
  pending_.end_step();
  ++progress_.step;
}

// Runs the forward and backward pass of each local micro-batch. The last starts the all-reduce.
std::vector<Engine::Outcome> Engine::accumulate_gradients(const PhaseSpec& phase, const Step& step,
                                                          PhaseBuffers& buffers) {
  PhaseOptimizer* optimizer = optimizer_of(phase);
  const auto read_later = keys_read_after(recipe_, &phase - recipe_.phases.data(), step.when);
  weightings_.at(phase.name).begin(count_uneven_losses(phase, step, buffers));
  std::vector<Outcome> outcomes(step.states.size());
  for (size_t index = 0; index < outcomes.size(); ++index) {
    auto& [state, result] = outcomes[index];
    state = step.states[index];
    result = forward(phase, step, index, state);
    keep_detached(state, read_later);
    if (optimizer != nullptr) optimizer->backward(result.total);
    result.detach();
    buffers.finish_micro_batch();
  }
  return outcomes;
}

// Returns whether the update was skipped, as a boolean on the device.
at::Tensor Engine::update_weights(const PhaseSpec& phase, const Step& step) {
  PhaseOptimizer* optimizer = optimizer_of(phase);
  if (optimizer == nullptr) return at::zeros({}, at::device(comm_.device()).dtype(at::kBool));
  const std::vector<at::Tensor> gradients = optimizer->finish_all_reduce();
  RECORD_USER_SCOPE("update");
  const GradientCheck check = optimizer->check_and_clip(gradients);
  pending_.add_update(phase.name, optimizer->parameters(), check, optimizer->loss_scale());
  if (step.saver != nullptr) step.saver->protect();  // It copies what it has yet to write.
  if (!phase.optimizer->is_native()) {
    const Key key = Key(recipe_.run.seed).fold("update").fold(step.when.step).fold(phase.name);
    seed_default_generator(key, comm_.device());
  }
  optimizer->step(gradients, schedule_factor(phase), check);
  return check.skip;
}

PhaseResult Engine::forward(const PhaseSpec& phase, const Step& step, size_t index, State& state) {
  RECORD_USER_SCOPE("forward");
  Pass pass = pass_for(step, index);
  pass.observer = step.observer;
  if (step.observer != nullptr) step.observer->start_micro_batch(index, phase, state);
  PhaseResult result = runner_.run_losses(phase, state, pass);
  weightings_.at(phase.name).weigh(index, result.losses);
  Runner::add_losses(phase, pass, result);
  if (step.observer != nullptr && !phase.trains.empty())
    step.observer->before_backward(optimizer_of(phase)->leaves());
  return result;
}

// A rank's first micro-batch can be counted by its own forward pass. Exact mode counts them all in
// one way, since a pass without gradients may round differently.
std::vector<LossCounts> Engine::count_uneven_losses(const PhaseSpec& phase, const Step& step,
                                                    const PhaseBuffers& buffers) const {
  const std::set<size_t>& uneven = weightings_.at(phase.name).uneven_losses();
  std::vector<LossCounts> counts(step.states.size());
  for (size_t i = recipe_.run.exact ? 0 : 1; i < counts.size() && !uneven.empty(); ++i) {
    RECORD_USER_SCOPE("count");
    counts[i] = runner_.count_losses(phase, uneven, step.states[i], pass_for(step, i));
    buffers.restore();
  }
  return counts;
}

// Queues the phase's metrics for the log, and hands its states on to the next phase.
void Engine::record(const PhaseSpec& phase, std::vector<Outcome> outcomes, Step& step) {
  pending_.begin_phase();
  for (size_t index = 0; index < outcomes.size(); ++index) {
    auto& [state, result] = outcomes[index];
    step.states[index] = std::move(state);
    pending_.add_result(index, result);
    if (recipe_.phases.size() > 1 && result.total.defined())
      pending_.add_metric(phase.name + "/loss", result.total);
  }
}

Pass Engine::pass_for(const Step& step, size_t index) const {
  const int64_t number = own_micro_batches_.begin + static_cast<int64_t>(index);
  return training_pass(recipe_.run, step.when.step, number, step.batches[index]);
}

// A network that no phase trains stays in eval mode, so its buffers cannot change.
std::vector<at::Tensor> Engine::training_buffers(const PhaseSpec& phase, StepInfo when) const {
  std::vector<at::Tensor> live;
  for (const std::string& name : networks_called(phase, when)) {
    if (!recipe_.trains(name)) continue;
    for (const auto& [key, buffer] : networks_.at(name).network().buffers()) live.push_back(buffer);
  }
  return live;
}

double Engine::schedule_factor(const PhaseSpec& phase) {
  if (!phase.schedule) return 1;
  const double factor = phase.schedule->rate(1, progress_.step);
  return phase.schedule->metric() ? factor * progress_.plateaus[phase.name].factor : factor;
}

}  // namespace lockstep
