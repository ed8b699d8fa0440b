#include "tools/dry_run.h"

#include <c10/core/Allocator.h>
#include <c10/core/GradMode.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <atomic>
#include <set>

#include "comm/backward_pass.h"
#include "core/text.h"

namespace lockstep {
namespace {

// LibTorch's CPU allocator tells this of every tensor while it is the thread's profiler.
struct AllocationMeter final : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*data*/, int64_t bytes, size_t /*allocated*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    peak = std::max(peak.load(), held += bytes);
  }
  bool memoryProfilingEnabled() const override { return true; }

  std::atomic<int64_t> held = 0;
  std::atomic<int64_t> peak = 0;
};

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
    pass.run(1, [&](int leaf, const at::Tensor& /*gradient*/) { reached.push_back(leaf); });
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
  const auto meter = std::make_shared<AllocationMeter>();
  const c10::DebugInfoGuard metering(c10::DebugInfoKind::PROFILER_STATE, meter);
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
        if (when.training && total.defined() && !phase.trains.empty()) {
          // Python's backward pass may fail, or reach what its graph does not show.
          const auto reached = networks_reached(total, phase, networks, recipe.uses_python);
          for (const std::string& name : phase.trains)
            learns[{&phase, name}] |= reached.contains(name);
        }
      } catch (const InputError& error) {
        fail_input("{} ({}at step {})", error.what(), when.training ? "" : "in validation ",
                   format_count(when.step));
      }
      const std::vector<std::string> keys = state.keys();
      keep_detached(state, {keys.begin(), keys.end()});
    }
  }
  for (const auto& [pair, learned] : learns) {
    if (learned) continue;
    fail_input("{}: trains '{}', but no gradient of its losses ever reaches that network",
               pair.first->where, pair.second);
  }
  recorder.found.activation_bytes = meter->peak;
  return recorder.found;
}

}  // namespace lockstep
