// This file holds the training step. `advance` is all of it, and the rest are its parts in order.
#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include "core/tensor/noise.h"
#include "engine/engine.h"
#include "recipe/flow.h"
#include "run/saver.h"

namespace lockstep {

void Engine::advance(const std::vector<MicroBatch>& batches, Saver* saver, StepObserver* observer) {
  pending_.begin_step(progress_.step, batches);
  for (const MicroBatch& batch : batches) pending_.add_padding(recipe_.data, batch);
  Step step{{progress_.step, true}, batches, runner_.states_of(batches), saver, observer};
  const int64_t period = recipe_.run.audit_period();
  audit_.reset();
  if (period > 0 && (progress_.step + 1) % period == 0 && observer == nullptr)
    audit_.emplace(recipe_.run, progress_.step, data_, runner_, comm_);
  is_in_step_ = true;
  std::vector<const PhaseSpec*> phases;
  for (const PhaseSpec& phase : recipe_.phases) {
    if (phase.condition.holds_at(step.when)) phases.push_back(&phase);
  }
  for (const PhaseSpec* phase : phases) run_phase(*phase, step, phase == phases.back());
  if (phases.empty()) pending_.end_losses(comm_);
  pending_.end_step();
  ++progress_.step;
  is_in_step_ = is_half_updated_ = false;
}

// Every collective precedes the update, so a rank that has begun the last update can finish the
// step.
void Engine::run_phase(const PhaseSpec& phase, Step& step, bool is_last) {
  RECORD_USER_SCOPE(phase.name);
  learn_only(networks_, phase.trains);
  if (!progress_.uninitialized.empty()) initialize_from_data(phase, step);
  PhaseBuffers& buffers = buffers_.emplace(training_buffers(phase, step.when));

  std::vector<Outcome> outcomes = accumulate_gradients(phase, step, buffers);
  if (weightings_.at(phase.name).find_uneven_losses()) {  // This is rare: see Note [counts].
    if (PhaseOptimizer* optimizer = optimizer_of(phase)) optimizer->drop_gradients();
    outcomes = accumulate_gradients(phase, step, buffers);
  }
  if (audit_) recompute_shadows(phase, step, buffers);
  record(phase, std::move(outcomes), step);
  if (is_last) pending_.end_losses(comm_);
  buffers.share(comm_);

  const at::Tensor skipped = update_weights(phase, step);
  is_half_updated_ = is_half_updated_ || !buffers.empty();
  buffers.commit(skipped);
  buffers_.reset();
  batch_losses_.reset();
  for (const std::string& name : phase.trains) networks_.at(name).refresh_and_update_ema(skipped);
}

// Runs the forward and backward pass of each local micro-batch. The last starts the all-reduce.
std::vector<Engine::Outcome> Engine::accumulate_gradients(const PhaseSpec& phase, const Step& step,
                                                          PhaseBuffers& buffers) {
  PhaseOptimizer* optimizer = optimizer_of(phase);
  const auto read_later = keys_read_after(recipe_, &phase - recipe_.phases.data(), step.when);
  weightings_.at(phase.name).begin(count_uneven_losses(phase, step, buffers));
  if (BatchKeys::are_needed(phase, step.when)) batch_losses_.emplace(phase, step.when);
  std::vector<Outcome> outcomes(step.states.size());
  device_time_.mark();
  for (size_t index = 0; index < outcomes.size(); ++index) {
    const bool gathers = index == 0 && batch_losses_;
    outcomes[index] = gathers ? gather_batch(phase, step, buffers) : run_losses(phase, step, index);
    finish_forward(phase, step, index, outcomes[index]);
    auto& [state, result] = outcomes[index];
    keep_detached(state, read_later);
    const bool is_audited = audit_ && index == audit_->own_index;
    const Reducer::Tap tap = is_audited ? digest_into(audit_->own, phase, result.total) : nullptr;
    if (optimizer != nullptr) optimizer->backward(result.total, tap);
    result.detach();
    buffers.finish_micro_batch();
  }
  device_time_.mark();
  return outcomes;
}

// Adds the loss to a digest, and returns what adds its gradients.
Reducer::Tap Engine::digest_into(DigestSums& sums, const PhaseSpec& phase,
                                 const at::Tensor& loss) const {
  const size_t number = &phase - recipe_.phases.data();
  sums.add(number, -1, loss);
  return
      [&sums, number](int leaf, const at::Tensor& gradient) { sums.add(number, leaf, gradient); };
}

// Takes other ranks' micro-batches through the phase as those ranks have, and keeps only digests.
void Engine::recompute_shadows(const PhaseSpec& phase, const Step& step,
                               const PhaseBuffers& buffers) {
  RECORD_USER_SCOPE("audit");
  const auto read_later = keys_read_after(recipe_, &phase - recipe_.phases.data(), step.when);
  for (StepAudit::Shadow& shadow : audit_->shadows) {
    const Pass pass = training_pass(recipe_.run, step.when.step, shadow.number, shadow.batch);
    PhaseResult result = runner_.run_losses(phase, shadow.state, pass);
    weightings_.at(phase.name).apply(result.losses);
    Runner::add_losses(phase, pass, result);
    if (batch_losses_) batch_losses_->add_to(result, shadow.number, shadow.state);
    keep_detached(shadow.state, read_later);
    const Reducer::Tap tap = digest_into(shadow.sums, phase, result.total);
    if (PhaseOptimizer* optimizer = optimizer_of(phase)) optimizer->probe(result.total, tap);
    buffers.restore();
  }
}

// Returns whether the update was skipped, as a boolean on the device.
at::Tensor Engine::update_weights(const PhaseSpec& phase, const Step& step) {
  PhaseOptimizer* optimizer = optimizer_of(phase);
  if (optimizer == nullptr) return at::zeros({}, at::device(comm_.device()).dtype(at::kBool));
  const std::vector<at::Tensor> gradients = optimizer->finish_all_reduce();
  RECORD_USER_SCOPE("update");
  const GradientCheck check = optimizer->prepare(gradients);
  is_half_updated_ = true;
  pending_.add_update(phase.name, optimizer->parameters(), check, optimizer->loss_scale());
  if (step.saver != nullptr) step.saver->protect();  // It copies what it has yet to write.
  if (!phase.optimizer->is_native()) {
    const Key key = Key(recipe_.run.seed).fold("update").fold(step.when.step).fold(phase.name);
    seed_default_generator(key, comm_.device());
  }
  optimizer->step(gradients, schedule_factor(phase), check);
  return check.skip;
}

// Returns a copy of the keys that a local micro-batch has as the phase begins.
State Engine::start_micro_batch(const PhaseSpec& phase, const Step& step, size_t index) {
  State state = step.states[index];
  if (step.observer != nullptr) step.observer->start_micro_batch(index, phase, state);
  return state;
}

Engine::Outcome Engine::run_losses(const PhaseSpec& phase, const Step& step, size_t index) const {
  RECORD_USER_SCOPE("forward");
  State state = start_micro_batch(phase, step, index);
  PhaseResult result = runner_.run_losses(phase, state, pass_for(step, index, step.observer));
  return {std::move(state), std::move(result)};
}

// Collective. Finds the losses over the whole batch, and returns the first local micro-batch's
// forward pass, which comes last so that it need not be repeated: see Note [batch losses].
Engine::Outcome Engine::gather_batch(const PhaseSpec& phase, const Step& step,
                                     const PhaseBuffers& buffers) {
  BatchKeys& keys = batch_losses_->keys();
  for (size_t index = 1; index < step.states.size(); ++index) {
    RECORD_USER_SCOPE("gather");
    // A pass without gradients may round differently, which would tie the bits to the ranks, and
    // Python code may need them.
    const c10::AutoGradMode grad(recipe_.run.exact || recipe_.uses_python);
    State state = start_micro_batch(phase, step, index);
    runner_.inject(phase.name, phase.injectors, state, pass_for(step, index, step.observer));
    keys.put(index, state, recipe_.run.micro_batch);
    buffers.restore();
  }
  Outcome first = run_losses(phase, step, 0);
  keys.put(0, first.first, recipe_.run.micro_batch);
  batch_losses_->compute(runner_, Key(recipe_.run.seed).fold("batch").fold(step.when.step), comm_);
  return first;
}

// Weighs a micro-batch's losses against those of the others, and adds them up.
void Engine::finish_forward(const PhaseSpec& phase, const Step& step, size_t index,
                            Outcome& outcome) {
  auto& [state, result] = outcome;
  if (step.observer != nullptr) step.observer->start_micro_batch(index, phase, state);
  weightings_.at(phase.name).weigh(index, result.losses);
  Runner::add_losses(phase, pass_for(step, index, step.observer), result);
  if (batch_losses_) {
    batch_losses_->add_to(result, own_micro_batches_.begin + static_cast<int64_t>(index), state,
                          step.observer);
  }
  if (step.observer != nullptr && !phase.trains.empty())
    step.observer->before_backward(optimizer_of(phase)->leaves());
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

Pass Engine::pass_for(const Step& step, size_t index, PassObserver* observer) const {
  const int64_t number = own_micro_batches_.begin + static_cast<int64_t>(index);
  Pass pass = training_pass(recipe_.run, step.when.step, number, step.batches[index]);
  pass.observer = observer;
  return pass;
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
