#include "train/engine/runner.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <span>

#include "core/tensor/noise.h"
#include "device/transfer.h"

namespace lockstep {
namespace {

// LibTorch reports a wrong shape and a failing device with one type of exception.
bool blames_the_machine(const std::string& message) {
  return std::ranges::any_of(
      std::array{"CUDA", "cuDNN", "CUBLAS", "cuFFT", "NCCL", "allocate", "out of memory"},
      [&](const char* word) { return message.find(word) != std::string::npos; });
}

template <class Action>
void run_placed(const Placed& placed, const Operation& operation, const State& state, Moment moment,
                const Action& action) {
  RECORD_USER_SCOPE(placed.name);
  try {
    action();
  } catch (const InputError& error) {
    fail_input("{}: {}", placed.where, error.what());
  } catch (const c10::Error& error) {
    std::string message = fmt::format("{}: {}", placed.where, error.what_without_backtrace());
    if (blames_the_machine(error.what_without_backtrace())) throw Error(message);
    for (const std::string& key : operation.inputs(moment.step)) {
      if (state.has(key)) message += fmt::format("; '{}' is {}", key, state.at(key).describe());
    }
    throw InputError(message);
  }
}

}  // namespace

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
    }
  }
  return states;
}

Context Runner::context_for(const std::string& scope, Key key, const Pass& pass) const {
  Context context;
  context.step = pass.moment.step;
  context.training = pass.moment.training;
  context.key = key;
  context.device = device_;
  context.samples = pass.samples;
  context.report = [&scope, &pass](const std::string& name, const at::Tensor& value) {
    if (pass.on_metric) pass.on_metric(scope + '/' + name, value.detach());
  };
  // Shared, since an injector may copy its context for its children.
  context.call = [this, &pass, key, calls = std::make_shared<int64_t>(0)](
                     const NetworkCall& call, Values arguments,
                     const std::map<std::string, Value>& named) {
    ManagedNetwork& network = networks_.at(call.network);
    arguments = network.arrange(call.method, std::move(arguments), named);
    if (pass.before_call) pass.before_call(call, arguments);
    seed_default_generator(key.fold("call").fold((*calls)++), device_);
    return network.call(call, arguments, pass.moment.training && !pass.eval_networks);
  };
  return context;
}

void Runner::inject(const std::string& scope, const std::vector<InjectorSpec>& specs, State& state,
                    const Pass& pass, size_t begin, size_t end) const {
  const Key key = pass.key.fold(scope).fold("injector");
  for (size_t i = begin; i < std::min(end, specs.size()); ++i) {
    const InjectorSpec& spec = specs[i];
    if (!spec.gate.open_at(pass.moment)) continue;
    // Keyed by name, so that adding an injector leaves the others' draws as they were.
    const auto namesakes = std::ranges::count(std::span(specs).first(i), spec.name, &Placed::name);
    const c10::AutoGradMode grad(c10::GradMode::is_enabled() && !spec.no_grad);
    run_placed(spec, *spec.injector, state, pass.moment, [&] {
      spec.injector->run(state, context_for(scope, key.fold(spec.name).fold(namesakes), pass));
    });
    if (spec.no_grad) {  // An alias of its input would still carry the input's history.
      for (const std::string& out : spec.injector->outputs()) {
        state.set(out, state.at(out).detached(), state.sample_rate(out));
      }
    }
    if (pass.after_injector) pass.after_injector(spec, state);
  }
}

at::Tensor Runner::run_phase(const PhaseSpec& phase, State& state, const Pass& pass) const {
  inject(phase.name, phase.injectors, state, pass);
  const Key key = pass.key.fold(phase.name).fold("loss");
  at::Tensor total;
  for (const LossSpec& spec : phase.losses) {
    if (!spec.gate.open_at(pass.moment)) continue;
    const double weight = spec.weight.at(pass.moment.step);
    const c10::AutoGradMode grad(c10::GradMode::is_enabled() && weight != 0);
    run_placed(spec, *spec.loss, state, pass.moment, [&] {
      const at::Tensor value =
          spec.loss->compute(state, context_for(phase.name, key.fold(spec.name), pass));
      if (pass.on_metric) pass.on_metric(phase.name + "/loss/" + spec.name, value.detach());
      if (weight != 0) total = total.defined() ? total.add(value, weight) : value.mul(weight);
    });
  }
  return total;
}

void keep_detached(State& state, const std::set<std::string>& keys) {
  for (const std::string& key : state.keys()) {
    constexpr std::string_view kLength = "_length";
    const bool length_of_kept =
        key.ends_with(kLength) && keys.contains(key.substr(0, key.size() - kLength.size()));
    if (keys.contains(key) || length_of_kept) {
      state.set(key, state.at(key).detached(), state.sample_rate(key));
    } else {
      state.erase(key);
    }
  }
}

}  // namespace lockstep
