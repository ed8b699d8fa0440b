#include "cli/api/module_state.h"

#include <ATen/ATen.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "core/error.h"

namespace lockstep {
namespace {

// Returns the tensor that a layer computes with. `head->weight = embedding->weight` changes that
// tensor, and not the registered one.
at::Tensor tensor_in_use(const torch::nn::Module& layer, const std::string& key,
                         const at::Tensor& registered) {
  if (const auto* linear = dynamic_cast<const torch::nn::LinearImpl*>(&layer)) {
    if (key == "weight" || key == "bias") return key == "weight" ? linear->weight : linear->bias;
  }
  const auto* embedding = dynamic_cast<const torch::nn::EmbeddingImpl*>(&layer);
  return embedding != nullptr && key == "weight" ? embedding->weight : registered;
}

NamedTensors parameters_in_use(const torch::nn::Module& module) {
  NamedTensors found;
  NamedTensors borrowed;  // These come last, so that a tied tensor keeps its registered name.
  const auto add_own = [&](const std::string& path, const torch::nn::Module& layer) {
    // A ParameterList or ParameterDict keeps its tensors in no members.
    const bool has_members = !layer.name().starts_with("torch::nn::Parameter");
    for (const auto& item : layer.named_parameters(/*recurse=*/false)) {
      const std::string name = path.empty() ? item.key() : path + '.' + item.key();
      const at::Tensor tensor = tensor_in_use(layer, item.key(), item.value());
      // Its owners are then the registry, the copy of it that this loop walks, and `tensor`.
      const bool abandoned = has_members && tensor.is_same(item.value()) && tensor.use_count() <= 3;
      if (!tensor.defined() || !tensor.is_leaf() || (abandoned && tensor.requires_grad())) {
        fail_input(
            "no member holds the registered parameter '{}', so it would be saved untrained; keep "
            "what register_parameter returns, and tie weights by using one tensor in both places",
            name);
      }
      (tensor.is_same(item.value()) ? found : borrowed).push_back({name, tensor});
    }
  };
  module.apply(torch::nn::Module::ConstNamedModuleApplyFunction(add_own));
  found.insert(found.end(), borrowed.begin(), borrowed.end());
  return found;
}

// Moving or casting such parameters would give each its own memory.
void refuse_shared_memory(const NamedTensors& parameters) {
  std::map<const void*, const NamedTensor*> owners;
  for (const NamedTensor& parameter : parameters) {
    const NamedTensor* first =
        owners.emplace(parameter.tensor.const_data_ptr(), &parameter).first->second;
    if (first->tensor.is_same(parameter.tensor) || parameter.tensor.numel() == 0) continue;
    fail_input(
        "the parameters '{}' and '{}' share their memory but are not tied; use one tensor in both "
        "places, or give one a clone",
        first->name, parameter.name);
  }
}

}  // namespace

ModuleState::ModuleState(torch::nn::Module& module, const at::TensorOptions& options,
                         Aliases& aliases) {
  const NamedTensors parameters = parameters_in_use(module);
  refuse_shared_memory(parameters);
  // Not `to(device, dtype)`, which would turn counters and indices into floats too.
  module.to(options.device());
  std::map<const c10::TensorImpl*, std::string> first_names;
  const auto adopt = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
    const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name);
    if (!is_new) {
      aliases[name] = first->second;
      return;
    }
    const at::Tensor data = tensor.detach().to(options.device());
    tensor.set_data((data.is_floating_point() ? data.to(options) : data).contiguous());
    registered_.push_back({name, tensor, is_parameter, 0, tensor.const_data_ptr()});
    // The engine gets an alias of a buffer, so that its copies do not count as owners.
    (is_parameter && tensor.requires_grad() ? parameters_ : buffers_)
        .push_back({name, is_parameter ? tensor : tensor.detach()});
    if (!is_parameter) live_.push_back(tensor.variable_data());
  };
  for (const auto& [name, tensor] : parameters) adopt(name, tensor, true);
  for (const auto& item : module.named_buffers()) adopt(item.key(), item.value(), false);
  for (Registered& entry : registered_) {
    if (!entry.is_parameter) entry.owners = entry.tensor.use_count();
  }
}

void ModuleState::begin_call(bool to_undo) {
  for (Registered& entry : registered_) entry.version = entry.tensor._version();
  if (!to_undo || live_.empty()) return;
  if (copies_.empty()) {
    for (const at::Tensor& buffer : live_) copies_.push_back(at::empty_like(buffer));
  }
  at::_foreach_copy_(copies_, live_);
}

void ModuleState::check_call() const {
  for (const Registered& entry : registered_) {
    const bool replaced =
        entry.tensor.const_data_ptr() != entry.memory || entry.tensor.use_count() < entry.owners;
    if (entry.is_parameter && (replaced || entry.tensor._version() != entry.version)) {
      fail_input(
          "the call changed the parameter '{}', so the ranks' weights would drift apart; make it a "
          "buffer, or set it in the constructor",
          entry.name);
    }
    if (replaced) {
      fail_input(
          "a call assigned to the buffer '{}', which leaves the registered tensor as it was, so "
          "checkpoints and the other ranks would lack the change; change it in place, with copy_",
          entry.name);
    }
  }
}

void ModuleState::undo_call() const {
  if (!live_.empty()) at::_foreach_copy_(live_, copies_);
}

}  // namespace lockstep
