#include "cli/api/module_network.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "core/error.h"
#include "core/tensor/map_tensors.h"
#include "core/tensor/noise.h"
#include "models/host_generator.h"
#include "models/torchscript/errors.h"
#include "models/torchscript/values.h"

namespace lockstep {
namespace {

// Describes a C++ method as TorchScript would, so that the same rules for arguments apply.
c10::FunctionSchema schema_of(const std::string& name, const api::detail::Method& method) {
  std::vector<c10::Argument> arguments = {c10::Argument("self")};
  for (size_t i = 0; i < method.types.size(); ++i) {
    arguments.emplace_back(method.names.empty() ? fmt::format("_{}", i + 1) : method.names[i],
                           method.types[i]);
  }
  return {name, "", std::move(arguments), {}};
}

// An accelerator's kernels may add in any order, so there a little difference proves nothing.
bool same_results(const Values& first, const Values& second) {
  const std::vector<at::Tensor> expected = Value(first).tensors();
  const std::vector<at::Tensor> found = Value(second).tensors();
  return Value(first).describe() == Value(second).describe() &&
         std::ranges::equal(expected, found, [](const at::Tensor& a, const at::Tensor& b) {
           if (!a.is_floating_point()) return !a.is_cpu() || a.equal(b);
           const at::Tensor exact = a.detach().to(at::kFloat);
           const double gap = (exact - b.detach()).norm().item<double>();
           return !(gap > (a.is_cpu() ? 1e-6 : 1e-2) * exact.norm().item<double>());
         });
}

class ModuleNetwork final : public Network, public NamedResults {
 public:
  ModuleNetwork(const api::detail::NetworkType& type, std::shared_ptr<torch::nn::Module> module,
                const at::TensorOptions& options, Aliases& aliases)
      : type_(&type),
        module_(std::move(module)),
        device_(options.device()),
        state_(*module_, options, aliases) {
    for (const auto& [name, method] : type.methods) schemas_.emplace(name, schema_of(name, method));
  }

  NamedTensors parameters() const override { return state_.parameters(); }
  NamedTensors buffers() const override { return state_.buffers(); }
  void set_training(bool training) override {
    training_ = training;
    module_->train(training);
  }

  std::vector<std::string> methods() const override {
    std::vector<std::string> names;
    for (const auto& [name, method] : type_->methods)
      names.insert(name == "forward" ? names.begin() : names.end(), name);
    return names;
  }
  std::vector<std::string> argument_names(const std::string& method) const override {
    return type_->methods.at(method).names;
  }

  Values call(const std::string& name, const Values& arguments) override {
    return call_choosing(name, arguments, {});
  }

  Values call_choosing(const std::string& name, const Values& arguments,
                       const ResultChoice& choice) override {
    if (training_ && checked_.insert(name).second) refuse_hidden_state(name, arguments, choice);
    return run(name, arguments, choice, /*undo=*/!training_);
  }

 private:
  Values run(const std::string& name, const Values& arguments, const ResultChoice& choice,
             bool undo) {
    const auto given = script_arguments(schemas_.at(name), arguments, {}, device_);
    seed_host_generator_like(device_);
    state_.begin_call(undo);
    c10::IValue returned;
    try {
      returned = type_->methods.at(name).call(*module_, given);
    } catch (const std::invalid_argument& error) {
      fail_input("{}.{}: {}", type_->name, name, error.what());
    }
    state_.check_call();
    if (undo) state_.undo_call();
    return script_results(returned, choice);
  }

  // C++ cannot list a class's members, so state that is not registered shows only in its effect.
  void refuse_hidden_state(const std::string& name, const Values& arguments,
                           const ResultChoice& choice) {
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    const at::Tensor random_state = generator.get_state();
    const auto trial_call = [&] {
      const Values copies = map_tensors(arguments, [](const at::Tensor& x) { return x.clone(); });
      const Value results = Value(run(name, copies, choice, /*undo=*/true)).detached();
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(random_state);
      return map_tensors(results.list(), [](const at::Tensor& x) { return x.clone(); });
    };
    const Values first = trial_call();
    if (same_results(first, trial_call())) return;
    fail_input(
        "{}.{} gives other results when it is called again with the same arguments, buffers and "
        "random draws, so it has state that checkpoints and the other ranks would lack; keep that "
        "in a tensor from register_buffer, change it in place, and draw only with LibTorch",
        type_->name, name);
  }

  const api::detail::NetworkType* type_;
  std::shared_ptr<torch::nn::Module> module_;
  at::Device device_;
  ModuleState state_;
  std::map<std::string, c10::FunctionSchema> schemas_;
  std::set<std::string> checked_;  // The methods that `refuse_hidden_state` has checked.
  bool training_ = true;
};

}  // namespace

void as_input_error(const std::function<void()>& users_code) {
  try {
    users_code();
  } catch (const std::invalid_argument& error) {
    fail_input("{}", error.what());
  } catch (const c10::Error& error) {
    if (is_machine_failure(error)) throw;
    fail_input("{}", error.what_without_backtrace());
  }
}

std::unique_ptr<Network> build_module_network(const api::detail::NetworkType& type,
                                              const api::detail::Builder& builder, const Init& init,
                                              Aliases& aliases) {
  std::shared_ptr<torch::nn::Module> module;
  seed_default_generator(init.key, at::kCPU);
  as_input_error([&] { module = builder.build(); });
  const c10::NoGradGuard no_grad;
  return std::make_unique<ModuleNetwork>(type, std::move(module), init.options, aliases);
}

}  // namespace lockstep
