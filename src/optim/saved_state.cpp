#include "optim/saved_state.h"

#include <ATen/ATen.h>

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "core/error.h"
#include "core/tensor/safetensors.h"

namespace lockstep {
namespace {

std::string parameter_of(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

// Rules share the names "step" and "momentum_buffer" but not their meaning, so the first of these
// arrays that a parameter has tells its rule: Adam, RMSProp, AdaGrad, SGD, or Muon.
template <class Has>
std::string_view mark_of_rule(const std::string& parameter, const Has& has) {
  for (const char* array : {".exp_avg", ".square_avg", ".sum", ".step", ".momentum_buffer"}) {
    if (has(parameter + array)) return array;
  }
  return "";
}

// A Python optimiser may use a rule's names for other things, as Adamax does, so only its class
// tells its rule. Returns nothing for a native optimiser's file.
std::optional<std::string_view> mark_of_python_class(const SafetensorsFile& file) {
  static const std::map<std::string, std::string_view> marks = {
      {"Adam", ".exp_avg"}, {"AdamW", ".exp_avg"}, {"RMSprop", ".square_avg"},
      {"Adagrad", ".sum"},  {"SGD", ".step"},      {"Muon", ".momentum_buffer"}};
  if (!file.has("python/structure")) return std::nullopt;
  const at::Tensor bytes = file.read("python/structure");
  const auto* const text = bytes.const_data_ptr<uint8_t>();
  // Python writes an infinity as no JSON allows, but none of these classes keeps one.
  const auto structure =
      nlohmann::json::parse(text, text + bytes.numel(), nullptr, /*allow_exceptions=*/false);
  const auto found = marks.find(structure.is_object() ? structure.value("class", "") : "");
  return found != marks.end() ? found->second : "other";
}

void require_own_state(const SafetensorsFile& file, const std::set<std::string>& own) {
  std::set<std::string> given;  // The parameters that have any state in the file.
  for (const auto& [name, entry] : file.header().tensors) {
    if (name.starts_with("python/") || name.starts_with("loss_scale")) continue;
    if (!own.contains(name)) {
      fail_input("{} has '{}', which this optimiser does not keep; it has such names as '{}'",
                 file.path().string(), name, *own.begin());
    }
    given.insert(parameter_of(name));
  }
  if (given.empty()) fail_input("{} holds no optimiser's state", file.path().string());
  for (const std::string& name : own) {
    const bool needed = !name.ends_with(".step") && !name.ends_with(".previous") &&
                        !name.ends_with(".last_factor") && !name.starts_with("tower/");
    if (needed && !file.has(name) && given.contains(parameter_of(name)))
      fail_input("{} lacks '{}', so it is another optimiser's", file.path().string(), name);
  }
}

}  // namespace

void load_state_by_name(const SafetensorsFile& file, StateSource source,
                        const NamedTensors& state) {
  std::set<std::string> own;
  for (const auto& [name, tensor] : state) own.insert(name);
  if (source == StateSource::kHandedOver) require_own_state(file, own);
  const auto class_mark =
      source == StateSource::kHandedOver ? std::nullopt : mark_of_python_class(file);
  const bool is_pytorchs = source == StateSource::kHandedOver || class_mark.has_value();
  for (const auto& [name, tensor] : state) {
    const std::string parameter = parameter_of(name);
    const auto ours = mark_of_rule(parameter, [&](const auto& key) { return own.contains(key); });
    const auto theirs = mark_of_rule(parameter, [&](const auto& key) { return file.has(key); });
    if (class_mark.value_or(ours) != ours) continue;
    // PyTorch's SGD counts no steps, and ours treats only the first apart.
    const bool lacks_steps = is_pytorchs && ours == ".step" && theirs == ".momentum_buffer";
    const bool is_learned_value = own.contains(name + ".start") || name.ends_with(".start");
    if (ours != theirs && !lacks_steps && !is_learned_value) continue;
    if (!tensor.is_meta() && file.has(name)) {
      file.read_into(name, tensor);
    } else if (lacks_steps && name.ends_with(".step")) {
      tensor.fill_(1);
    }
  }
}

}  // namespace lockstep
