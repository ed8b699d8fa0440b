#include "engine/labels.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "engine/buffers.h"

namespace lockstep {
namespace {

void check_labels_of_loss(const LossSpec& spec, const State& state, const Dataset& data) {
  const ClassLabels keys = *spec.loss->class_labels();
  with_error_place(spec.where, [&] {
    for (const auto& [label, item] : data.extreme_labels(state.data_key(keys.labels))) {
      for (const at::Tensor& logits : state.at(keys.logits).tensors()) {
        if (logits.dim() > 1) keys.check(label, logits.size(1), item);
      }
    }
  });
}

}  // namespace

void check_labels(const Recipe& recipe, const Networks& networks, const Runner& runner,
                  const std::vector<StepInfo>& step_kinds, const Dataset& data, int64_t samples) {
  const auto has_labels = [&](const std::string& key) {
    return key.ends_with("_label") || !data.class_names(key).empty();
  };
  if (std::ranges::none_of(data.keys(), has_labels)) return;
  const c10::NoGradGuard no_grad;
  std::set<const LossSpec*> checked;
  for (const StepInfo when : step_kinds) {
    std::set<const LossSpec*> due;
    for (const PhaseSpec& phase : recipe.phases) {
      for (const LossSpec& spec : phase.losses) {
        if (when.step < recipe.run.steps && spec.loss->class_labels() &&
            phase.condition.holds_at(when) && spec.condition.holds_at(when) &&
            checked.insert(&spec).second)
          due.insert(&spec);
      }
    }
    if (due.empty()) continue;

    std::vector<at::Tensor> live;
    for (const auto& [name, network] : networks) {
      for (const auto& [key, buffer] : network.network().buffers()) live.push_back(buffer);
    }
    const PhaseBuffers buffers(live);
    const Pass pass{when, Key(0).fold("labels"), samples};
    State state = runner.state_of(data.training(recipe.run.seed, 0, samples));
    for (auto phase = recipe.phases.begin(); !due.empty(); ++phase) {
      if (!phase->condition.holds_at(when)) continue;
      runner.inject(phase->name, phase->injectors, state, pass);
      for (const LossSpec& spec : phase->losses) {
        if (due.erase(&spec) > 0) check_labels_of_loss(spec, state, data);
      }
    }
    buffers.restore();
  }
}

}  // namespace lockstep
