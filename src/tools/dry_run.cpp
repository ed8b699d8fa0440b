#include "tools/dry_run.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <set>

#include "comm/backward_pass.h"
#include "core/text.h"
#include "engine/batch_keys.h"
#include "engine/fault_origin.h"
#include "engine/metric_gatherer.h"
#include "tools/allocation_meter.h"

namespace lockstep {
namespace {

// Describes each injector's outputs as they are when it first runs.
struct OutputRecorder final : PassObserver {
  void after_injector(const InjectorSpec& spec, const State& state) override {
    if (found.outputs.contains(&spec)) return;
    for (const std::string& key : spec.injector->outputs())
      found.outputs[&spec].push_back(key + ' ' + state.at(key).describe());
  }

  DryRun found;
};

// Returns those of the phase's networks that a gradient of `loss` may reach.
std::set<std::string> networks_reached(const at::Tensor& loss, const PhaseSpec& phase,
                                       const Networks& networks, bool differentiate) {
  NamedTensors leaves;
  for (const std::string& name : phase.trains) {
    const Network& network = networks.at(name).network();
    for (const auto& [key, tensor] : network.parameters()) leaves.push_back({name, tensor});
    for (const DerivedWeight* weight : network.derived_weights())
      leaves.push_back({name, weight->value});
  }
  WantedLeaves wanted(leaves);
  BackwardPass pass(loss, wanted);
  std::vector<int> reached = pass.reached();
  if (differentiate) {
    reached.clear();
    watch_backward_pass(phase.where, at::kCPU, /*worked_before=*/false, [&] {
      pass.run(1, [&](int leaf, const at::Tensor& /*gradient*/) { reached.push_back(leaf); });
    });
  }
  std::set<std::string> names;
  for (const int leaf : reached) names.insert(leaves[leaf].name);
  return names;
}

}  // namespace

DryRun dry_run(const Recipe& recipe, Networks& networks, const Runner& runner,
               const std::vector<StepInfo>& step_kinds, const MicroBatch& batch) {
  OutputRecorder recorder;
  std::map<std::pair<const PhaseSpec*, std::string>, bool> learns;
  const AllocationMeter meter;
  int64_t& activations = recorder.found.activation_bytes;
  for (const StepInfo when : step_kinds) {
    const c10::AutoGradMode grad(when.training);
    Pass pass{when, Key(recipe.run.seed), batch.samples};
    pass.items = batch.items;
    pass.observer = &recorder;
    State state = runner.state_of(batch);
    for (const PhaseSpec& phase : recipe.phases) {
      if (!phase.condition.holds_at(when)) continue;
      learn_only(networks, phase.trains);
      try {
        const at::Tensor total = runner.run_phase(phase, state, pass).total;
        if (BatchKeys::are_needed(phase, when)) {
          BatchKeys keys(phase, when);
          keys.put(0, state, batch.samples);
          keys.join(nullptr);
          runner.run_batch_losses(phase, keys.state(), pass);
        }
        activations = std::max(activations, meter.take_peak());
        if (when.training && total.defined() && !phase.trains.empty()) {
          // Python's backward pass may fail, or reach what its graph does not show.
          const auto reached = networks_reached(total, phase, networks, recipe.uses_python);
          for (const std::string& name : phase.trains)
            learns[{&phase, name}] |= reached.contains(name);
          meter.take_peak();  // Gradients are counted apart.
        }
      } catch (const InputError& error) {
        fail_input("{} ({}at step {})", error.what(), when.training ? "" : "in validation ",
                   format_count(when.step));
      }
      const std::vector<std::string> keys = state.keys();
      keep_detached(state, {keys.begin(), keys.end()});
    }
    if (!when.training) try_metrics(recipe, runner, state, batch, pass);
  }
  for (const auto& [pair, learned] : learns) {
    if (learned) continue;
    fail_input("{}: trains '{}', but no gradient of its losses ever reaches that network",
               pair.first->where, pair.second);
  }
  return recorder.found;
}

}  // namespace lockstep
