// One step of the engine: each phase's micro-batches, then its update.
#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/log.h"
#include "train/engine/buffers.h"
#include "train/engine/engine.h"
#include "train/recipe/flow.h"

namespace lockstep {
namespace {

// Ends a pass at its first call of a network that has yet to see data.
struct ReachedUninitialized : std::exception {};

bool all_finite(const at::Tensor& tensor) {
  return tensor.isfinite().all().item<bool>();
}

void report_unused(const std::string& phase, const NamedTensors& parameters,
                   const std::vector<at::Tensor>& gradients, std::set<std::string>& reported) {
  std::vector<std::string> unused;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!gradients[i].defined() && reported.insert(parameters[i].name).second)
      unused.push_back(parameters[i].name);
  }
  if (unused.empty()) return;
  log::info("Phase {} leaves alone {} parameters that have no gradient:\n  {}", phase,
            unused.size(), fmt::join(summarize_names(unused), "\n  "));
}

}  // namespace

Pass Engine::pass_for(size_t index) const {
  const int64_t number = share_.begin + static_cast<int64_t>(index);
  return {{progress_.step, true},
          Key(recipe_.run.seed).fold("step").fold(progress_.step).fold(number),
          recipe_.run.micro_batch};
}

StepResult Engine::step(const std::vector<MicroBatch>& batches, StepObserver* observer) {
  Work work{.batches = batches, .observer = observer};
  for (const MicroBatch& batch : batches) work.states.push_back(runner_.state_of(batch));
  work.totals.resize(batches.size());
  for (size_t number = 0; number < recipe_.phases.size(); ++number) {
    if (recipe_.phases[number].gate.open_at({progress_.step, true})) run_phase(number, work);
  }
  for (const at::Tensor& total : work.totals) work.meter.add("loss", total, 1, 1);
  work.meter.gather_into(ranks_, progress_.unlogged);
  ++progress_.step;
  return std::move(work.result);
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
    const auto sum = [&](const auto& parts) { return sum_over_micro_batches(ranks_, parts); };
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
  const Moment moment{progress_.step, true};
  learn_only(networks_, phase.trains);
  if (!progress_.uninitialized.empty()) initialize_networks(phase, work.states);

  std::vector<at::Tensor> live;
  for (const std::string& name : networks_called(phase, moment)) {
    if (!recipe_.trains(name)) continue;  // In eval mode.
    for (const auto& [key, buffer] : networks_.at(name).network().buffers()) live.push_back(buffer);
  }
  PhaseBuffers buffers(std::move(live));
  Learner* learner = phase.trains.empty() ? nullptr : &learners_.at(phase.name);
  const std::set<std::string> kept = keys_read_after(recipe_, number, moment);
  work.losses.clear();
  work.loss_owners.clear();
  for (size_t index = 0; index < work.states.size(); ++index) {
    const at::Tensor total = run_micro_batch(phase, index, work);
    if (learner != nullptr && work.observer != nullptr) {
      work.observer->before_backward(total, learner->gradients.leaves(), work.states[index]);
    }
    keep_detached(work.states[index], kept);
    if (learner != nullptr) learner->gradients.backward(total);
    buffers.finish_micro_batch();
  }

  const UpdateGate gate =
      learner != nullptr ? update(phase, *learner, work) : gate_update({}, {}, ranks_.device());
  buffers.commit(ranks_, gate.skip);
  for (const std::string& name : phase.trains) networks_.at(name).follow_update(gate.skip);
}

at::Tensor Engine::run_micro_batch(const PhaseSpec& phase, size_t index, Work& work) const {
  State& state = work.states[index];
  Pass pass = pass_for(index);
  pass.on_metric = [&](const std::string& name, const at::Tensor& value) {
    work.meter.add(name, value, 1, 1);
    work.losses.push_back({name, value});
    work.loss_owners.push_back(index);
    if (work.observer != nullptr) work.observer->after_metric(name, value, state);
  };
  if (work.observer != nullptr) {
    work.observer->start_micro_batch(index, phase, state);
    pass.after_injector = [&](const InjectorSpec& spec, const State& now) {
      work.observer->after_injector(spec, now);
    };
  }
  at::Tensor total = runner_.run_phase(phase, state, pass);
  if (total.defined()) {
    at::Tensor& sum = work.totals[index];
    sum = sum.defined() ? sum + total.detach() : total.detach();
    if (recipe_.phases.size() > 1) work.meter.add(phase.name + "/loss", total, 1, 1);
  }
  return total;
}

UpdateGate Engine::update(const PhaseSpec& phase, Learner& learner, Work& work) {
  const std::vector<at::Tensor> gradients = learner.gradients.finish();
  report_unused(phase.name, learner.gradients.parameters(), gradients, learner.reported_unused);
  UpdateGate gate = gate_update(gradients, phase.clip_norm, ranks_.device());
  double factor = phase.schedule ? phase.schedule->rate(1, progress_.step) : 1;
  if (phase.schedule && phase.schedule->metric()) factor *= progress_.plateaus[phase.name].factor;
  if (before_update) before_update();
  learner.optimizer->step(gradients, factor, gate);

  work.result.rates[phase.name + "/lr"] = learner.optimizer->rate() * factor;
  for (const auto& [name, value] : learner.optimizer->learned())
    work.result.rates[phase.name + '/' + name] = value;
  if (ranks_.rank() == 0) work.meter.add(phase.name + "/grad_norm", gate.norm, 1, 1);
  if (gate.skip.item<bool>()) {
    ++progress_.skips_in_a_row[phase.name];
    work.result.skips.push_back(explain_skip(phase, learner, gradients, work));
  } else {
    progress_.skips_in_a_row.erase(phase.name);
  }
  return gate;
}

Skip Engine::explain_skip(const PhaseSpec& phase, const Learner& learner,
                          const std::vector<at::Tensor>& gradients, const Work& work) const {
  // Each rank sends its first bad loss, then the items that it suspects, each ended by a NUL.
  std::string cause;
  std::set<size_t> blamed;
  for (size_t i = 0; i < work.losses.size(); ++i) {
    if (all_finite(work.losses[i].tensor)) continue;
    blamed.insert(work.loss_owners[i]);
    if (!cause.empty()) continue;
    cause = fmt::format("{} is {} in micro-batch {}, on rank {}", work.losses[i].name,
                        work.losses[i].tensor.item<double>(),
                        share_.begin + static_cast<int64_t>(work.loss_owners[i]), ranks_.rank());
  }
  std::string message = cause + '\0';
  for (size_t index = 0; index < work.batches.size(); ++index) {
    if (!blamed.empty() && !blamed.contains(index)) continue;
    for (const std::string& item : work.batches[index].items) message += item + '\0';
  }

  const std::vector<std::string> messages = ranks_.all_gather(message);
  const bool some_loss =
      std::ranges::any_of(messages, [](const auto& text) { return text[0] != '\0'; });
  Skip skip{phase.name};
  for (const std::string& text : messages) {
    const size_t cause_end = text.find('\0');
    if (some_loss && cause_end == 0) continue;
    if (skip.cause.empty()) skip.cause = text.substr(0, cause_end);
    for (size_t at = cause_end + 1; at < text.size(); at += skip.items.back().size() + 1) {
      skip.items.emplace_back(text.c_str() + at);
    }
  }
  for (size_t i = 0; i < gradients.size() && skip.cause.empty(); ++i) {
    if (!gradients[i].defined() || all_finite(gradients[i])) continue;
    skip.cause = fmt::format("every loss is finite, but the gradient of {} is not",
                             learner.gradients.parameters()[i].name);
  }
  if (skip.cause.empty()) skip.cause = "the gradient's norm overflows";
  return skip;
}

}  // namespace lockstep
