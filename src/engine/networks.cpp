#include "engine/networks.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "core/tensor/map_tensors.h"
#include "core/text.h"
#include "engine/weights.h"
#include "models/python/python_network.h"
#include "nn/recompute.h"
#include "recipe/record.h"

namespace lockstep {
namespace {

void copy_tensors(const NamedTensors& to, const NamedTensors& from) {
  // The batched copy takes one launch only if all of its tensors have one type.
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_type;
  for (size_t i = 0; i < to.size(); ++i) {
    auto& [targets, sources] = by_type[to[i].tensor.scalar_type()];
    targets.push_back(to[i].tensor.detach());
    sources.push_back(from[i].tensor.detach());
  }
  for (const auto& [type, pair] : by_type) at::_foreach_copy_(pair.first, pair.second);
}

Values call_for_results(Network& network, const NetworkCall& call, const Values& arguments) {
  if (auto* named = dynamic_cast<NamedResults*>(&network))
    return named->call_choosing(call.method, arguments, call.results);
  if (call.results.always_by_name) {
    fail_input("the results of {}.{} have no names, so 'out' must be a key or a list of keys",
               call.network, call.method);
  }
  return network.call(call.method, arguments);
}

// Runs `call` under autocast to `half`, if that is set. Its results come back in float32, so that
// every injector and loss works in that: the STFTs, the sorts and each sum over a batch.
template <class Call>
Values call_in_precision(std::optional<at::ScalarType> half, at::Device device, const Call& call) {
  if (!half) return call();
  // The cache would hand a later call the weights as they were before an update.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_dtype(device.type(), *half);
  at::autocast::set_autocast_enabled(device.type(), true);
  const auto leave =
      c10::make_scope_exit([&] { at::autocast::set_autocast_enabled(device.type(), false); });
  return map_tensors(call(), [&](const at::Tensor& result) {
    return result.defined() && result.scalar_type() == *half ? result.to(at::kFloat) : result;
  });
}

}  // namespace

ManagedNetwork::ManagedNetwork(const Recipe& recipe, const std::string& name, at::Device device,
                               bool with_ema)
    : name_(name),
      device_(device),
      half_(recipe.run.half_type()),
      spec_(&recipe.networks.at(name)),
      trained_(recipe.trains(name)) {
  Init init{Key(recipe.run.seed).fold("network").fold(name),
            at::device(device).dtype(recipe.run.scalar_type()), name};
  with_error_place(spec_->where, [&] { network_ = spec_->architecture->build(init); });
  const NamedTensors parameters = network_->parameters();
  for (const std::string& pattern : spec_->freeze) {
    if (std::ranges::any_of(parameters,
                            [&](const auto& p) { return matches_pattern(pattern, p.name); }))
      continue;
    fail_input("{}.freeze: '{}' matches no parameter; a pattern covers a whole name, such as '{}'",
               spec_->where, pattern, parameters.empty() ? "*" : parameters[0].name);
  }
  for (const NamedTensor& parameter : parameters) {
    const bool frozen =
        !parameter.tensor.requires_grad() || matches_any(spec_->freeze, parameter.name);
    parameter.tensor.requires_grad_(!frozen);
    if (!frozen) trainable_.push_back(parameter);
  }
  set_learning(false);
  if (!with_ema || !spec_->ema.enabled) return;
  init.is_average = true;
  with_error_place(spec_->where, [&] { averaged_ = spec_->architecture->build(init); });
  averaged_->set_training(false);
  for (const auto& [key, tensor] : averaged_->parameters()) tensor.requires_grad_(false);
  ema_.emplace(spec_->ema, averaged_->parameters(), parameters, recipe.run.batch);
}

const PythonNetwork* ManagedNetwork::python() const {
  return dynamic_cast<const PythonNetwork*>(network_.get());
}

std::vector<std::string> ManagedNetwork::load_first_weights() {
  if (!spec_->weights) return {};
  const WeightsSpec& weights = *spec_->weights;
  std::vector<std::string> loaded = with_error_place(spec_->where + ".weights", [&] {
    if (weights.random) return std::vector<std::string>();
    if (!names_a_run(weights.from) && !fs::exists(weights.from)) {
      const std::string advice = spec_->architecture->weights_advice();
      fail_input("there is no weights file or run {}{}{}", weights.from.string(),
                 advice.empty() ? "" : "; ", advice);
    }
    return load_weights(*network_, *spec_->architecture,
                        weights_path(name_, weights, Verify::kAllFiles),
                        {weights.prefix, weights.skip});
  });
  adopt_weights();
  return loaded;
}

void ManagedNetwork::adopt_weights() {
  refresh_derived_weights(*network_);
  if (averaged_) copy_tensors(state_of(*averaged_), state_of(*network_));
  average_changed_ = true;
}

void ManagedNetwork::refresh_and_update_ema(const at::Tensor& skip) {
  refresh_derived_weights(*network_);
  if (!ema_) return;
  ema_->update(skip);
  copy_tensors(averaged_->buffers(), network_->buffers());
  average_changed_ = true;
}

void ManagedNetwork::set_learning(bool learning) {
  if (std::exchange(learning_, learning) == learning) return;
  for (const auto& [key, tensor] : trainable_) tensor.requires_grad_(learning);
  for (const DerivedWeight* weight : network_->derived_weights()) {
    weight->value.requires_grad_(std::ranges::any_of(
        weight->sources, [](const at::Tensor& t) { return t.requires_grad(); }));
  }
}

Values ManagedNetwork::call(const NetworkCall& call, const Values& arguments, bool training,
                            bool eval_mode) {
  if (averaged_ && (call.ema || (!training && spec_->ema.delivered))) {
    // The EMA's derived weights are refreshed only now, since most steps never call it.
    if (std::exchange(average_changed_, false)) refresh_derived_weights(*averaged_);
    return call_copy(*averaged_, call, arguments, false);
  }
  return call_copy(*network_, call, arguments,
                   training && trained_ && !eval_mode && !call.eval && !call.ema);
}

Values ManagedNetwork::call_copy(Network& network, const NetworkCall& call, const Values& arguments,
                                 bool training) const {
  network.set_training(training);
  return call_in_precision(half_, device_, [&] {
    const auto body = [&network, call](const Values& given) {
      return call_for_results(network, call, given);
    };
    if (!spec_->recompute) return body(arguments);
    const Recomputation recomputation(network, training);
    return dynamic_cast<Segmented*>(&network) != nullptr ? body(arguments)
                                                         : segment(body, arguments);
  });
}

Values ManagedNetwork::arrange(const std::string& method, Values arguments,
                               const std::map<std::string, Value>& named) const {
  if (network_->takes_keywords()) {
    arguments.emplace_back(Value::Dict(named.begin(), named.end()));
    return arguments;
  }
  if (const auto methods = network_->methods(); std::ranges::count(methods, method) == 0) {
    fail_input("the network '{}' has no method '{}'; {}", name_, method, suggest(method, methods));
  }
  if (named.empty()) return arguments;
  const std::vector<std::string> names = network_->argument_names(method);
  for (const auto& [name, value] : named) {
    const auto position = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
    if (position == names.size()) {
      fail_input("{}.{} has no argument '{}'; {}", name_, method, name, suggest(name, names));
    }
    if (arguments.size() <= position) arguments.resize(position + 1);
    if (!arguments[position].is_none()) fail_input("the argument '{}' is given twice", name);
    arguments[position] = value;
  }
  return arguments;
}

Networks build_networks(const Recipe& recipe, at::Device device, bool with_ema) {
  Networks networks;
  for (const auto& [name, spec] : recipe.networks)
    networks.try_emplace(name, recipe, name, device, with_ema);
  return networks;
}

void learn_only(Networks& networks, const std::vector<std::string>& names) {
  for (auto& [name, network] : networks) network.set_learning(std::ranges::count(names, name) > 0);
}

std::set<std::string> networks_called(const PhaseSpec& phase, StepInfo when) {
  std::set<std::string> names;
  for (const auto& [entry, operation] : phase.operations()) {
    if (!entry->condition.holds_at(when)) continue;
    for (const NetworkCall& call : operation->calls()) names.insert(call.network);
  }
  return names;
}

}  // namespace lockstep
