// One step of the engine: each phase's micro-batches, then its update.
#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "engine/engine.h"
#include "recipe/flow.h"

namespace lockstep {
namespace {

// Ends a pass at its first call of a network that has yet to see data.
struct ReachedUninitialized : std::exception {};

}  // namespace

Pass Engine::pass_for(size_t index) const {
  const int64_t number = own_micro_batches_.begin + static_cast<int64_t>(index);
  return {{progress_.step, true},
          Key(recipe_.run.seed).fold("step").fold(progress_.step).fold(number),
          recipe_.run.micro_batch};
}

void Engine::advance(const std::vector<MicroBatch>& batches, StepObserver* observer) {
  pending_.begin_step(progress_.step, batches);
  Work work{runner_.states_of(batches), observer, std::vector<at::Tensor>(batches.size()), batches};
  for (size_t number = 0; number < recipe_.phases.size(); ++number) {
    if (recipe_.phases[number].condition.holds_at({progress_.step, true})) run_phase(number, work);
  }
  for (const at::Tensor& total : work.totals) pending_.add_metric("loss", total);
  pending_.end_step();
  ++progress_.step;
}

StepResult Engine::flush() {
  RECORD_USER_SCOPE("read metrics");
  StepResult result{pending_.steps()};
  result.skips = pending_.flush(comm_, progress_);
  for (auto& [phase, optimizer] : optimizers_) result.rates.merge(optimizer.take_rates());
  return result;
}

StepResult Engine::step(const std::vector<MicroBatch>& batches, StepObserver* observer) {
  advance(batches, observer);
  return flush();
}

// Runs each micro-batch as far as the network's first call, then hands over all the arguments.
void Engine::initialize_networks(const PhaseSpec& phase, const std::vector<State>& states) {
  const c10::NoGradGuard no_grad;
  const auto pending = [&](const std::string& name) {
    return progress_.uninitialized.contains(name);
  };
  while (std::ranges::any_of(networks_called(phase, {progress_.step, true}), pending)) {
    NetworkCall reached;
    std::vector<Values> arguments;
    for (size_t index = 0; index < states.size(); ++index) {
      State state = states[index];
      Pass pass = pass_for(index);
      pass.eval_networks = true;
      pass.before_call = [&](const NetworkCall& call, const Values& given) {
        if (!pending(call.network)) return;
        reached = call;
        arguments.push_back(given);
        throw ReachedUninitialized();
      };
      try {
        runner_.run_phase(phase, state, pass);
        return;  // This step does not call it after all.
      } catch (const ReachedUninitialized&) {
        continue;
      }
    }
    if (before_update) before_update();
    ManagedNetwork& network = networks_.at(reached.network);
    const auto sum = [&](const auto& parts) { return sum_over_micro_batches(comm_, parts); };
    try {
      network.network().initialize(reached.method, arguments, sum,
                                   progress_.uninitialized.at(reached.network));
    } catch (const InputError& error) {
      fail_input("{}: {}", recipe_.networks.at(reached.network).where, error.what());
    }
    network.adopt_weights();
    progress_.uninitialized.erase(reached.network);
  }
}

void Engine::run_phase(size_t number, Work& work) {
  const PhaseSpec& phase = recipe_.phases[number];
  RECORD_USER_SCOPE(phase.name);
  const StepInfo when{progress_.step, true};
  learn_only(networks_, phase.trains);
  if (!progress_.uninitialized.empty()) initialize_networks(phase, work.states);

  std::vector<at::Tensor> live;
  for (const std::string& name : networks_called(phase, when)) {
    if (!recipe_.trains(name)) continue;  // In eval mode.
    for (const auto& [key, buffer] : networks_.at(name).network().buffers()) live.push_back(buffer);
  }
  PhaseBuffers buffers(live);
  PhaseOptimizer* optimizer = phase.trains.empty() ? nullptr : &optimizers_.at(phase.name);
  std::vector<Outcome> outcomes;
  while (true) {  // Note [counts]
    outcomes = accumulate_gradients(number, work, buffers);
    std::vector<LossCounts> counts;
    for (Outcome& outcome : outcomes) counts.push_back(std::move(outcome.assumed_even));
    std::set<size_t> uneven = uneven_losses(comm_, counts, recipe_.run.micro_batches());
    if (uneven.empty()) break;
    uneven_losses_[number].merge(uneven);
    if (optimizer != nullptr) optimizer->drop_gradients();
  }
  record(phase, std::move(outcomes), work);

  const at::Tensor skip = optimizer != nullptr
                              ? update(phase, *optimizer)
                              : at::zeros({}, at::device(comm_.device()).dtype(at::kBool));
  buffers.commit(comm_, skip);
  for (const std::string& name : phase.trains) networks_.at(name).follow_update(skip);
}

std::vector<Engine::Outcome> Engine::accumulate_gradients(size_t number, const Work& work,
                                                          PhaseBuffers& buffers) {
  const PhaseSpec& phase = recipe_.phases[number];
  PhaseOptimizer* optimizer = phase.trains.empty() ? nullptr : &optimizers_.at(phase.name);
  const std::set<std::string> kept = keys_read_after(recipe_, number, {progress_.step, true});
  const std::set<size_t>& uneven = uneven_losses_[number];

  // A rank's first micro-batch can be counted by its own forward pass. Exact mode counts them all
  // in one way, since a pass without gradients may round differently.
  const size_t first_counted = recipe_.run.exact ? 0 : 1;
  std::vector<LossCounts> counts(work.states.size());
  for (size_t index = first_counted; index < counts.size() && !uneven.empty(); ++index) {
    RECORD_USER_SCOPE("count");
    Pass pass = pass_for(index);
    pass.items = work.batches[index].items;
    counts[index] = runner_.count_losses(phase, uneven, work.states[index], pass);
    buffers.restore();
  }

  std::optional<StepCounts> totals;
  std::vector<Outcome> outcomes(work.states.size());
  for (size_t index = 0; index < outcomes.size(); ++index) {
    Outcome& outcome = outcomes[index];
    outcome.state = work.states[index];
    at::Tensor total;
    {
      RECORD_USER_SCOPE("forward");
      const Pass pass = watched_pass(phase, index, work, outcome);
      LossTerms losses = runner_.run_losses(phase, outcome.state, pass);
      for (const auto& [loss, terms] : losses) {
        if (!uneven.contains(loss)) outcome.assumed_even[loss] = counts_of(terms);
        if (uneven.contains(loss) && index < first_counted) counts[index][loss] = counts_of(terms);
      }
      if (index == 0 && !counts[0].empty())
        totals.emplace(comm_, counts, own_micro_batches_.begin, recipe_.run.micro_batches());
      if (totals) totals->weigh(losses);
      total = Runner::add_losses(phase, losses, pass);
    }
    if (total.defined()) outcome.total = total.detach();
    if (optimizer != nullptr && work.observer != nullptr)
      work.observer->before_backward(total, optimizer->leaves(), outcome.state);
    keep_detached(outcome.state, kept);
    if (optimizer != nullptr) optimizer->backward(total);
    buffers.finish_micro_batch();
  }
  return outcomes;
}

// The pass that leaves its metrics in `outcome`, and shows itself to the observer.
Pass Engine::watched_pass(const PhaseSpec& phase, size_t index, const Work& work,
                          Outcome& outcome) {
  StepObserver* observer = work.observer;
  Pass pass = pass_for(index);
  pass.items = work.batches[index].items;
  pass.on_report = [observer, &outcome](const std::string& name, const Term& term) {
    outcome.metrics.emplace_back(name, term);
    if (observer != nullptr) observer->after_metric(name, term.mean, outcome.state);
  };
  pass.on_metric = [report = pass.on_report](const std::string& name, const at::Tensor& value) {
    report(name, {value, Count::of(1)});
  };
  pass.refuse_if = [this](const at::Tensor& wrong, const std::string& message) {
    pending_.refuse_if(wrong, fmt::format("step {}: {}", progress_.step + 1, message));
  };
  if (observer == nullptr) return pass;
  observer->start_micro_batch(index, phase, outcome.state);
  pass.after_injector = [observer](const InjectorSpec& spec, const State& now) {
    observer->after_injector(spec, now);
  };
  return pass;
}

void Engine::record(const PhaseSpec& phase, std::vector<Outcome> outcomes, Work& work) {
  pending_.begin_phase();
  for (size_t index = 0; index < outcomes.size(); ++index) {
    Outcome& outcome = outcomes[index];
    work.states[index] = std::move(outcome.state);
    for (const auto& [name, term] : outcome.metrics) pending_.add_loss(name, term, index);
    if (!outcome.total.defined()) continue;
    at::Tensor& sum = work.totals[index];
    sum = sum.defined() ? sum + outcome.total : outcome.total;
    if (recipe_.phases.size() > 1) pending_.add_metric(phase.name + "/loss", outcome.total);
  }
}

at::Tensor Engine::update(const PhaseSpec& phase, PhaseOptimizer& optimizer) {
  double factor = phase.schedule ? phase.schedule->rate(1, progress_.step) : 1;
  if (phase.schedule && phase.schedule->metric()) factor *= progress_.plateaus[phase.name].factor;
  return optimizer.update(factor, before_update, pending_);
}

}  // namespace lockstep
