#include "engine/statistics.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "core/log.h"
#include "core/tensor/safetensors.h"

namespace lockstep {
namespace {

constexpr std::string_view kStatisticsPrefix = "statistics.";

at::Tensor measure_injector(const Recipe& recipe, const Runner& runner, const PhaseSpec& phase,
                            size_t injector, StepInfo when, const StatisticsSample& sample) {
  const c10::NoGradGuard no_grad;
  const InjectorSpec& spec = phase.injectors[injector];
  log::info("Measuring the statistics of '{}'", spec.name);
  std::vector<at::Tensor> parts;
  for (const int64_t index : sample.indices) {
    const MicroBatch batch = sample.micro_batch(index);
    const Pass pass{when, Key(0).fold("statistics").fold(index), batch.samples, true};
    State state = runner.state_of(batch);
    for (const PhaseSpec* earlier = recipe.phases.data(); earlier != &phase; ++earlier) {
      if (earlier->condition.holds_at(when))
        runner.inject(earlier->name, earlier->injectors, state, pass);
    }
    runner.inject(phase.name, phase.injectors, state, pass, 0, injector);
    with_error_place(spec.where, [&] { parts.push_back(spec.injector->measure(state)); });
  }
  return sample.sum(parts);
}

}  // namespace

void complete_statistics(const Recipe& recipe, const Runner& runner,
                         const std::vector<StepInfo>& step_kinds, const StatisticsSample& sample,
                         Statistics& statistics) {
  for (const PhaseSpec& phase : recipe.phases) {
    for (size_t i = 0; i < phase.injectors.size(); ++i) {
      const InjectorSpec& spec = phase.injectors[i];
      const auto when = std::ranges::find_if(step_kinds, [&](StepInfo kind) {
        return phase.condition.holds_at(kind) && spec.condition.holds_at(kind);
      });
      if (spec.injector->needs_statistics() && when != step_kinds.end()) {
        at::Tensor& total = statistics[spec.injector->outputs().front()];
        if (!total.defined()) total = measure_injector(recipe, runner, phase, i, *when, sample);
      }
      // The injector gets its statistics at once, since the next measurement may run it.
      if (when != step_kinds.end()) give_statistics(spec, statistics);
    }
  }
  for (const auto& [name, metric] : recipe.metrics) {
    for (const InjectorSpec& spec : metric.injectors) give_statistics(spec, statistics);
  }
  for (const auto& [name, output] : recipe.samples) {
    for (const InjectorSpec& spec : output.injectors) give_statistics(spec, statistics);
  }
  for (const auto& [name, task] : recipe.tasks) {
    for (const InjectorSpec& spec : task.injectors) give_statistics(spec, statistics);
  }
}

void give_statistics(const InjectorSpec& spec, const Statistics& statistics) {
  const auto find = [&](const std::string& name) {
    return statistics.contains(name) ? statistics.at(name) : at::Tensor();
  };
  with_error_place(spec.where, [&] { spec.injector->set_statistics(find); });
}

Statistics read_statistics(const Checkpoint& checkpoint) {
  Statistics statistics;
  if (!checkpoint.has(kEngineFileName)) return statistics;
  const SafetensorsFile file(checkpoint.folder / kEngineFileName);
  for (const auto& [name, entry] : file.header().tensors) {
    if (name.starts_with(kStatisticsPrefix))
      statistics[name.substr(kStatisticsPrefix.size())] = file.read(name);
  }
  return statistics;
}

NamedTensors named_statistics(const Statistics& statistics) {
  NamedTensors named;
  for (const auto& [name, total] : statistics)
    named.push_back({std::string(kStatisticsPrefix) + name, total});
  return named;
}

}  // namespace lockstep
