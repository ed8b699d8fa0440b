#include "infer/samples.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "engine/validation.h"
#include "infer/outputs.h"
#include "run/checkpoints.h"

namespace lockstep {
namespace {

// Runs the phases' injectors only as far as the last one that makes a key that the table reads.
void run_phases_for(const Recipe& recipe, const Runner& runner, const std::string& name,
                    const SampleSpec& sample, State& state, const Pass& pass) {
  std::set<std::string> wanted = {sample.key_or(name)};
  for (auto spec = sample.injectors.rbegin(); spec != sample.injectors.rend(); ++spec) {
    if (!spec->condition.holds_at(pass.when)) continue;
    for (const std::string& key : spec->injector->outputs()) wanted.erase(key);
    for (const std::string& key : spec->injector->inputs(pass.when.step)) wanted.insert(key);
  }
  std::vector<std::pair<const PhaseSpec*, size_t>> active;
  size_t needed = 0;
  for (const PhaseSpec& phase : recipe.phases) {
    for (size_t i = 0; i < phase.injectors.size(); ++i) {
      if (!phase.condition.holds_at(pass.when) || !phase.injectors[i].condition.holds_at(pass.when))
        continue;
      active.emplace_back(&phase, i);
      const auto made = phase.injectors[i].injector->outputs();
      if (std::ranges::any_of(made, [&](const auto& key) { return wanted.contains(key); }))
        needed = active.size();
    }
  }
  active.resize(needed);
  for (const auto& [phase, i] : active)
    runner.inject(phase->name, phase->injectors, state, pass, i, i + 1);
}

void encode_sample(const SampleSpec& sample, const Shown& shown, const std::string& stem,
                   std::map<fs::path, std::string>& files) {
  OutputSpec whole = sample;
  if (sample.kind == "audio") {
    whole.kind = "spectrogram";
    for (int64_t i = 0; i < shown.tensor.size(0); ++i) {
      files[fmt::format("{}-{}{}", stem, i, ending_of(sample))] =
          encode_output(sample, {shown.tensor.narrow(0, i, 1), shown.sample_rate});
    }
  }
  // The channels of audio are drawn one below another, as its samples are.
  const Shown drawn = sample.kind == "audio" ? Shown{shown.tensor.flatten(0, -2)} : shown;
  files[stem + ending_of(whole)] = encode_output(whole, drawn, sample.columns, true);
}

}  // namespace

MicroBatch fixed_samples(const Dataset& data, int64_t count) {
  return data.validation_micro_batches(count) > 0 ? data.validation(0, count)
                                                  : data.training(0, 0, count);
}

std::map<fs::path, std::string> render_samples(
    const Recipe& recipe, const Runner& runner, int64_t steps_done,
    const std::function<MicroBatch(int64_t)>& samples_of) {
  const c10::NoGradGuard no_grad;
  std::map<fs::path, std::string> files;
  for (const auto& [name, sample] : recipe.samples) {
    const MicroBatch batch = samples_of(sample.count);
    const Pass pass = validation_pass(recipe, steps_done, 0, batch.samples);
    State state = runner.state_of(batch);
    run_phases_for(recipe, runner, name, sample, state, pass);
    runner.inject("samples", sample.injectors, state, pass);
    if (!state.has(sample.key_or(name))) continue;  // Its injector's condition does not hold.
    with_error_place(sample.where, [&] {
      encode_sample(sample, show_key(recipe, name, sample, state),
                    name + '/' + step_name(steps_done), files);
    });
  }
  return files;
}

}  // namespace lockstep
