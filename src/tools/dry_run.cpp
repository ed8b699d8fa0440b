#include "tools/dry_run.h"

#include <c10/core/Allocator.h>
#include <c10/core/GradMode.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <unordered_set>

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

std::unordered_set<const torch::autograd::Node*> graph_of(const at::Tensor& loss) {
  std::unordered_set<const torch::autograd::Node*> nodes;
  std::vector<const torch::autograd::Node*> open = {loss.defined() ? loss.grad_fn().get()
                                                                   : nullptr};
  while (!open.empty()) {
    const torch::autograd::Node* node = open.back();
    open.pop_back();
    if (node == nullptr || !nodes.insert(node).second) continue;
    for (const auto& edge : node->next_edges()) open.push_back(edge.function.get());
  }
  return nodes;
}

bool reaches(const std::unordered_set<const torch::autograd::Node*>& graph,
             const Network& network) {
  const auto reached = [&](const at::Tensor& leaf) {
    return graph.contains(torch::autograd::impl::try_get_grad_accumulator(leaf).get());
  };
  return std::ranges::any_of(network.parameters(), reached, &NamedTensor::tensor) ||
         std::ranges::any_of(network.derived_weights(), reached, &DerivedWeight::value);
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
        const auto graph = graph_of(total);
        for (const std::string& name : phase.trains) {
          if (when.training && total.defined())
            learns[{&phase, name}] |= reaches(graph, networks.at(name).network());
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
