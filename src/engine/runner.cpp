#include "engine/runner.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "core/tensor/noise.h"
#include "device/transfer.h"
#include "engine/fault_origin.h"

namespace lockstep {
namespace {

constexpr const char* kLengthSuffix = "_length";

State detached_part(State state, const std::vector<std::string>& keys) {
  keep_detached(state, {keys.begin(), keys.end()});
  return state;
}

// Applies the true lengths that a network gave beside `result`. They run along the dimension that
// its inputs padded, or else the only one that could have a length.
Paddings with_stated_lengths(Paddings paddings, const Value& result, const Value& stated) {
  if (!result.is_tensor() || !stated.is_tensor()) return paddings;
  const at::Tensor& x = result.tensor();
  const at::Tensor& lengths = stated.tensor();
  if (x.dim() < 2 || lengths.is_floating_point() || !lengths.sizes().equals({x.size(0)}))
    return paddings;
  std::vector<int64_t> dims;
  for (int64_t dim = 1; dim < x.dim(); ++dim) {
    const bool traced = !paddings.empty() && !paddings[0].empty();
    if (traced ? paddings[0].lengths().contains(dim) : x.size(dim) > 1) dims.push_back(dim);
  }
  if (dims.size() != 1) return paddings;
  return {Padding(dims[0], lengths, x.size(dims[0]))};
}

void add_metric(const std::string& name, Term term, const Pass& pass, PhaseResult& result) {
  term.mean = term.mean.detach();
  if (pass.observer != nullptr) pass.observer->after_metric(name, term.mean);
  result.metrics.push_back({name, std::move(term)});
}

}  // namespace

Pass training_pass(const RunOptions& run, int64_t step, int64_t number, const MicroBatch& batch) {
  return {.when = {step, true},
          .key = Key(run.seed).fold("step").fold(step).fold(number),
          .samples = run.micro_batch,
          .items = batch.items,
          .is_part_of_batch = true};
}

Runner::Runner(Networks& networks, at::Device device, at::ScalarType type)
    : networks_(networks), device_(device), type_(type) {
  type_cpu_memory_errors();
}

template <class Action>
void Runner::run_entry(const RecipeEntry& entry, const Operation& operation, const State& state,
                       StepInfo when, const Action& action) const {
  RECORD_USER_SCOPE(entry.name);
  const FaultWatch watch(device_);
  try {
    action();
  } catch (const InputError& error) {
    fail_input("{}: {}", entry.where, error.what());
  } catch (const c10::Error& error) {
    std::string message = fmt::format("{}: {}", entry.where, error.what_without_backtrace());
    for (const std::string& key : operation.inputs(when.step)) {
      if (state.has(key)) message += fmt::format("; '{}' is {}", key, state.at(key).describe());
    }
    throw_fault(watch.origin_of(error, worked_.contains(&entry)), message);
  }
  worked_.insert(&entry);
}

at::Tensor Runner::to_device(const at::Tensor& tensor) const {
  return tensor.to(device_, tensor.is_floating_point() ? type_ : tensor.scalar_type(),
                   /*non_blocking=*/true);
}

State Runner::state_of(const MicroBatch& batch) const {
  return std::move(states_of({&batch, 1}).front());
}

std::vector<State> Runner::states_of(std::span<const MicroBatch> batches) const {
  std::vector<at::Tensor> tensors;
  for (const MicroBatch& batch : batches) {
    for (const auto& [key, tensor] : batch.tensors) tensors.push_back(tensor);
  }
  tensors = upload(tensors, device_);
  auto next = tensors.begin();
  std::vector<State> states;
  for (const MicroBatch& batch : batches) {
    State& state = states.emplace_back();
    for (const auto& [key, on_host] : batch.tensors) {
      const auto rate = batch.sample_rates.find(key);
      state.set(key, to_device(*next++),
                rate == batch.sample_rates.end() ? std::nullopt : std::optional(rate->second));
      state.set_host_copy(key, on_host, key);
    }
    for (const auto& [key, texts] : batch.texts) {
      state.set(key, Values(texts.begin(), texts.end()));
      state.set_host_copy(key, {}, key);
    }
    for (const auto& [key, axes] : batch.true_lengths) {
      Padding padding;
      for (const auto& [dim, lengths] : axes)
        padding.set(dim, at::tensor(lengths, at::kLong), state.tensor(key).size(dim));
      state.set_padding(key, std::move(padding));
    }
  }
  return states;
}

Context Runner::context_for(const std::string& scope, Key key, const Pass& pass,
                            PhaseResult* result) const {
  Context context;
  context.step = pass.when.step;
  context.training = pass.when.training;
  context.key = key;
  context.device = device_;
  context.samples = pass.samples;
  context.full_samples = pass.full_samples;
  context.items = pass.items;
  context.report = [&scope, &pass, result](const std::string& name, const Term& term) {
    if (result != nullptr) add_metric(scope + '/' + name, term, pass, *result);
  };
  context.refuse_if = [result](const at::Tensor& wrong, const std::string& message) {
    if (result != nullptr) result->refusals.emplace_back(wrong, message);
  };
  context.trace_padding = [this, &pass](const NetworkCall& call, const State& inputs,
                                        const std::vector<std::string>& keys,
                                        const Values& results) {
    const std::string name = fmt::format("{}.{}", call.network, call.method);
    return trace_padding(fmt::format("{}({})", name, fmt::join(keys, ", ")), "a result of " + name,
                         detached_part(inputs, keys), results, pass.when,
                         [&](const State& sample, const Context& alone) {
                           Values arguments;
                           for (const std::string& key : keys) arguments.push_back(sample.at(key));
                           return Value(alone.call(call, std::move(arguments), {}));
                         });
  };
  // The counter is shared, since an injector may copy its context for its children.
  context.call = [this, &pass, key, calls = std::make_shared<int64_t>(0)](
                     const NetworkCall& call, Values arguments,
                     const std::map<std::string, Value>& named) {
    ManagedNetwork& network = networks_.at(call.network);
    arguments = network.arrange(call.method, std::move(arguments), named);
    if (pass.observer != nullptr) pass.observer->before_call(call, arguments);
    seed_default_generator(key.fold("call").fold((*calls)++), device_);
    return network.call(call, arguments, pass.when.training, pass.eval_networks);
  };
  return context;
}

Paddings Runner::trace_padding(const std::string& maker, const std::string& name,
                               const State& inputs, const Value& result, StepInfo when,
                               const std::function<Value(State&, const Context&)>& run) const {
  const c10::NoGradGuard no_grad;
  const std::string scope;
  const Pass alone{.when = when, .eval_networks = true};
  return tracer_.trace(maker, name, inputs, result, [&](State sample) {
    const FaultWatch watch(device_);
    try {
      return run(sample, context_for(scope, alone.key, alone));
    } catch (const c10::Error& error) {
      throw_fault(watch.origin_of(error, /*worked_before=*/false), error.what_without_backtrace());
    }
  });
}

// An output's padding is traced only when a loss or an injector asks for it.
void Runner::defer_padding(const InjectorSpec& spec, const State& inputs, State& state,
                           const Pass& pass) const {
  const std::vector<std::string> outputs = spec.injector->outputs();
  for (const std::string& key : outputs) {
    const bool has_lengths =
        outputs.size() > 1 && std::ranges::count(outputs, key + kLengthSuffix) > 0;
    if ((!inputs.has_padding() && !has_lengths) || state.knows_padding(key)) continue;
    state.defer_paddings(
        key, [this, &spec, key, inputs, when = pass.when, result = state.at(key).detached(),
              lengths = has_lengths ? state.at(key + kLengthSuffix) : Value()] {
          const std::string maker = fmt::format("{} {} {} {}", fmt::ptr(&spec), key, when.training,
                                                when.step % spec.injector->period());
          Paddings traced = trace_padding(maker, fmt::format("'{}'", key), inputs, result, when,
                                          [&](State& sample, const Context& alone) {
                                            spec.injector->run(sample, alone);
                                            return sample.at(key);
                                          });
          return with_stated_lengths(std::move(traced), result, lengths);
        });
  }
}

void Runner::inject(const std::string& scope, const std::vector<InjectorSpec>& specs, State& state,
                    const Pass& pass, size_t begin, size_t end, PhaseResult* result) const {
  const Key key = pass.key.fold(scope).fold("injector");
  for (size_t i = begin; i < std::min(end, specs.size()); ++i) {
    const InjectorSpec& spec = specs[i];
    if (!spec.condition.holds_at(pass.when)) continue;
    // Draws are keyed by name, so that adding an injector leaves the others' draws as they were.
    const auto namesakes =
        std::ranges::count(std::span(specs).first(i), spec.name, &RecipeEntry::name);
    const c10::AutoGradMode grad(c10::GradMode::is_enabled() && !spec.no_grad);
    const State inputs =
        state.has_padding() ? detached_part(state, spec.injector->inputs(pass.when.step)) : State();
    run_entry(spec, *spec.injector, state, pass.when, [&] {
      spec.injector->run(state,
                         context_for(scope, key.fold(spec.name).fold(namesakes), pass, result));
    });
    defer_padding(spec, inputs, state, pass);
    if (spec.no_grad) {  // An alias of its input would still carry the input's history.
      for (const std::string& out : spec.injector->outputs()) state.detach(out);
    }
    if (pass.observer != nullptr) pass.observer->after_injector(spec, state);
  }
}

PhaseResult Runner::run_losses(const PhaseSpec& phase, State& state, const Pass& pass) const {
  PhaseResult result;
  inject(phase.name, phase.injectors, state, pass, 0, SIZE_MAX, &result);
  for (size_t i = 0; i < phase.losses.size(); ++i) {
    if (!pass.is_part_of_batch || !phase.losses[i].spans_batch())
      run_loss(phase, i, state, pass, result);
  }
  return result;
}

PhaseResult Runner::run_batch_losses(const PhaseSpec& phase, const State& state,
                                     const Pass& pass) const {
  PhaseResult result;
  for (size_t i = 0; i < phase.losses.size(); ++i) {
    if (phase.losses[i].spans_batch()) run_loss(phase, i, state, pass, result);
  }
  return result;
}

void Runner::run_loss(const PhaseSpec& phase, size_t number, const State& state, const Pass& pass,
                      PhaseResult& result) const {
  const LossSpec& spec = phase.losses[number];
  if (!spec.condition.holds_at(pass.when)) return;
  const Key key = pass.key.fold(phase.name).fold("loss").fold(spec.name);
  const c10::AutoGradMode grad(c10::GradMode::is_enabled() && spec.weight.at(pass.when.step) != 0);
  run_entry(spec, *spec.loss, state, pass.when, [&] {
    result.losses[number] = spec.loss->compute(state, context_for(phase.name, key, pass, &result));
  });
}

void Runner::add_losses(const PhaseSpec& phase, const Pass& pass, PhaseResult& result) {
  at::Tensor& total = result.total;
  for (const auto& [number, terms] : result.losses) {
    const LossSpec& spec = phase.losses[number];
    const double weight = spec.weight.at(pass.when.step);
    const at::Tensor value = add_terms(terms);
    add_metric(phase.name + "/loss/" + spec.name, {value, Count::of(1)}, pass, result);
    if (weight != 0) total = total.defined() ? total.add(value, weight) : value.mul(weight);
  }
}

PhaseResult Runner::run_phase(const PhaseSpec& phase, State& state, const Pass& pass) const {
  PhaseResult result = run_losses(phase, state, pass);
  add_losses(phase, pass, result);
  return result;
}

LossCounts Runner::count_losses(const PhaseSpec& phase, const std::set<size_t>& losses, State state,
                                const Pass& pass) const {
  const c10::NoGradGuard no_grad;
  std::vector<size_t> active;
  std::set<std::string> wanted;
  const auto want = [&](const std::vector<std::string>& keys) {
    for (const std::string& key : keys) wanted.insert({key, key + kLengthSuffix});
  };
  for (const size_t i : losses) {
    if (!phase.losses[i].condition.holds_at(pass.when)) continue;
    active.push_back(i);
    want(phase.losses[i].loss->counted_inputs(pass.when.step));
  }
  std::set<size_t> needed;
  for (size_t i = phase.injectors.size(); i-- > 0;) {
    const InjectorSpec& spec = phase.injectors[i];
    if (!spec.condition.holds_at(pass.when)) continue;
    for (const std::string& key : spec.injector->outputs()) {
      if (wanted.erase(key) > 0) needed.insert(i);
    }
    if (needed.contains(i)) want(spec.injector->inputs(pass.when.step));
  }
  for (const size_t i : needed) inject(phase.name, phase.injectors, state, pass, i, i + 1);

  const Key key = pass.key.fold(phase.name).fold("loss");
  LossCounts counts;
  for (const size_t i : active) {
    const LossSpec& spec = phase.losses[i];
    run_entry(spec, *spec.loss, state, pass.when, [&] {
      counts[i] = spec.loss->counts(state, context_for(phase.name, key.fold(spec.name), pass));
    });
  }
  return counts;
}

void keep_detached(State& state, const std::set<std::string>& keys) {
  for (const std::string& key : state.keys()) {
    constexpr std::string_view kLength = kLengthSuffix;
    const bool length_of_kept =
        key.ends_with(kLength) && keys.contains(key.substr(0, key.size() - kLength.size()));
    if (keys.contains(key) || length_of_kept) {
      state.detach(key);
    } else {
      state.erase(key);
    }
  }
}

}  // namespace lockstep
