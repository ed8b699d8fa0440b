#include "tools/preview_keys.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "loader/files.h"
#include "pipeline/injectors/common.h"

namespace lockstep {
namespace {

bool has_float_channels(const Value& value) {
  return value.is_tensor() && value.tensor().dim() > 2 && value.tensor().is_floating_point();
}

// If each channel of `after` is that of `before` shifted and scaled, `source` learns to undo it.
// The values tell this, so that a Python function's normalisation is undone as a native one's is.
void learn_normalisation(KeySource& source, const Value& before, const Value& after) {
  if (!has_float_channels(before) || !has_float_channels(after) ||
      before.tensor().sizes() != after.tensor().sizes()) {
    return;
  }
  const auto by_channel = [](const at::Tensor& x) {
    return x.to(at::kFloat).transpose(0, 1).flatten(1);
  };
  const at::Tensor x = by_channel(after.tensor());
  const at::Tensor y = by_channel(source.restore(before.tensor()));
  const at::Tensor centred = x - x.mean(1, true);
  const at::Tensor gain = (centred * y).mean(1, true) / centred.square().mean(1, true);
  const at::Tensor offset = y.mean(1, true) - (gain * x.mean(1, true));
  const at::Tensor error = (x * gain + offset - y).abs().max();
  if (error.le(1e-3 * y.abs().max()).item<bool>()) {
    source.gain = gain.t();
    source.offset = offset.t();
  }
}

void add_data_sources(const Recipe& recipe, PreparedBatch& prepared) {
  for (const std::string& key : prepared.state.keys()) {
    KeySource& source = prepared.sources[key];
    source.data_key = key;
    if (prepared.state.sample_rate(key)) source.sound = key;
    const auto table = recipe.data.find(key);
    const Value& value = prepared.state.at(key);
    if (table == recipe.data.end() || !has_float_channels(value)) continue;
    try {
      learn_normalisation(source, restore_values(value.tensor(), table->second), value);
    } catch (const c10::Error&) {
      continue;  // A transform has changed the channels that `normalize` describes.
    }
  }
}

// Each output comes from the input at its place, or from the first if their numbers differ.
void follow_injector(const Injector& injector, int64_t step, const State& before,
                     PreparedBatch& prepared) {
  const std::vector<std::string> inputs = injector.inputs(step);
  const std::vector<std::string> outputs = injector.outputs();
  const std::map<std::string, KeySource> known = prepared.sources;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& key = outputs[i];
    prepared.sources.erase(key);
    if (inputs.empty()) continue;
    const std::string& input = inputs[inputs.size() == outputs.size() ? i : 0];
    if (!known.contains(input)) continue;
    KeySource& source = prepared.sources[key] = known.at(input);
    if (prepared.state.sample_rate(key)) source.sound = key;
    learn_normalisation(source, before.at(input), prepared.state.at(key));
  }
}

}  // namespace

at::Tensor KeySource::restore(const at::Tensor& x) const {
  if (!gain.defined() || x.dim() < 3 || x.size(1) != gain.size(1)) return x;
  return x * along_dim(gain.contiguous(), x, 1) + along_dim(offset.contiguous(), x, 1);
}

PreparedBatch prepare_for_networks(const Recipe& recipe, const Runner& runner,
                                   const MicroBatch& batch, const Pass& pass) {
  PreparedBatch prepared{runner.state_of(batch)};
  add_data_sources(recipe, prepared);
  bool reached_network = false;
  const auto use = [&](const std::vector<std::string>& keys) {
    for (const std::string& key : keys) {
      if (prepared.sources.contains(key) && std::ranges::count(prepared.used, key) == 0)
        prepared.used.push_back(key);
    }
  };
  for (const PhaseSpec& phase : recipe.phases) {
    if (!phase.condition.holds_at(pass.when)) continue;
    for (size_t i = 0; i < phase.injectors.size(); ++i) {
      const InjectorSpec& spec = phase.injectors[i];
      if (!spec.condition.holds_at(pass.when)) continue;
      reached_network = reached_network || !spec.injector->calls().empty();
      if (reached_network) {
        use(spec.injector->inputs(pass.when.step));
        continue;
      }
      const State before = prepared.state;
      runner.inject(phase.name, phase.injectors, prepared.state, pass, i, i + 1);
      follow_injector(*spec.injector, pass.when.step, before, prepared);
    }
    for (const LossSpec& spec : phase.losses) {
      if (!spec.condition.holds_at(pass.when)) continue;
      reached_network = reached_network || !spec.loss->calls().empty();
      use(spec.loss->inputs(pass.when.step));
    }
  }
  if (!prepared.used.empty()) return prepared;
  for (const auto& [key, table] : recipe.data) use({key});
  return prepared;
}

}  // namespace lockstep
