#include "models/torchscript/state.h"

#include <ATen/core/class_type.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include "core/error.h"

namespace lockstep {
namespace {

// This works in place, since other attributes may refer to the tensor: an LSTM lists its weights.
void move_and_cast(const at::Tensor& tensor, const at::TensorOptions& options) {
  const at::ScalarType type =
      tensor.is_floating_point() ? options.dtype().toScalarType() : tensor.scalar_type();
  tensor.set_data(tensor.detach().to(options.dtype(type), /*non_blocking=*/false, /*copy=*/true,
                                     at::MemoryFormat::Contiguous));
}

bool is_script_number(const c10::IValue& value) {
  return value.isInt() || value.isDouble() || value.isBool();
}

bool overwrites_unread(const MethodEffects& effects, const ScriptSlot& slot) {
  const ClassAttribute attribute = slot.attribute();
  return !effects.reads(attribute) &&
         effects.overwritten.contains({slot.owner.get(), attribute.second});
}

[[noreturn]] void fail_changed_parameter(const std::string& name) {
  fail_input(
      "the call changed the parameter '{}', so the ranks' weights would drift apart; make it a "
      "buffer, or set it before saving the model",
      name);
}

[[noreturn]] void fail_misshapen_buffer(const std::string& name, const c10::IValue& value,
                                        at::IntArrayRef shape) {
  fail_input(
      "the call made the buffer '{}' {}, but it must keep its shape {}, for the ranks to share it",
      name, value.isTensor() ? format_shape(value.toTensor().sizes()) : "None",
      format_shape(shape));
}

}  // namespace

struct ScriptState::Walk {
  const AssignedAttributes& assigned;
  const std::set<std::string>& unsaved;
  at::TensorOptions options;
  std::map<const c10::TensorImpl*, std::string> first_names;
  std::map<const c10::TensorImpl*, size_t> buffer_numbers;
  // Each parameter's memory in the file, held so that no other tensor gets its address.
  std::map<const void*, NamedTensor> memory;
};

ScriptState::ScriptState(const ScriptObject& module, const AssignedAttributes& assigned,
                         const std::set<std::string>& unsaved, const at::TensorOptions& options) {
  const c10::NoGradGuard no_grad;
  Walk walk{assigned, unsaved, options, {}, {}, {}};
  visit(module, "", walk);
  set_training(true);
}

void ScriptState::visit(const ScriptObject& module, const std::string& prefix, Walk& walk) {
  const c10::ClassTypePtr type = module->type();
  for (size_t i = 0; i < type->numAttributes(); ++i) {
    const std::string& name = type->getAttributeName(i);
    const ScriptSlot slot{module, i, prefix + name, module->getSlot(i)};
    const c10::IValue& value = slot.original;
    const bool assigned = walk.assigned.contains({type.get(), name});
    const bool dense = value.isTensor() && value.toTensor().defined() &&
                       value.toTensor().layout() == at::kStrided && !value.toTensor().is_complex();
    const bool registered = value.isTensor() && (type->is_parameter(i) || type->is_buffer(i));
    if (value.isModule()) {
      visit(value.toObject(), slot.name + '.', walk);
    } else if (name == "training" && value.isBool()) {
      modes_.push_back(slot);
    } else if (value.isDevice()) {
      slot.set(walk.options.device());
    } else if (registered && dense) {
      add_tensor(slot, assigned, walk);
    } else if (registered && !walk.unsaved.contains(slot.name)) {
      fail_input(
          "'{}' is complex or sparse, which a checkpoint cannot hold; keep a real tensor instead",
          slot.name);
    } else if (assigned && is_script_number(value)) {
      const at::Scalar number = value.toScalar();
      buffers_.push_back({slot.name, at::scalar_tensor(number, walk.options.dtype(number.type()))});
      uses_.push_back({{slot}, true, {}, {}});
      names_.numbers.insert(slot.name);
      names_.omitted.insert(slot.name);
    } else {
      if (dense && !walk.first_names.contains(value.unsafeToTensorImpl()))
        move_and_cast(value.toTensor(), walk.options);
      plain_.add(slot, assigned);
    }
  }
}

void ScriptState::add_tensor(const ScriptSlot& slot, bool assigned, Walk& walk) {
  const at::Tensor& tensor = slot.original.toTensor();
  const c10::TensorImpl* identity = tensor.unsafeGetTensorImpl();
  if (walk.unsaved.contains(slot.name)) names_.omitted.insert(slot.name);
  const auto [first, is_new] = walk.first_names.emplace(identity, slot.name);
  if (!is_new) {
    names_.aliases[slot.name] = first->second;
  } else if (slot.owner->type()->is_parameter(slot.index) && tensor.is_floating_point()) {
    const auto [owner, alone] =
        walk.memory.emplace(tensor.const_data_ptr(), NamedTensor{slot.name, tensor.detach()});
    if (!alone && tensor.numel() > 0) sharing_ = {owner->second.name, slot.name};
    move_and_cast(tensor, walk.options);
    // The engine gets an alias of a frozen parameter, so that it cannot unfreeze the module's own.
    parameters_.push_back({slot.name, tensor.requires_grad() ? tensor : tensor.detach()});
  } else {
    move_and_cast(tensor.requires_grad_(false), walk.options);
    walk.buffer_numbers[identity] = buffers_.size();
    buffers_.push_back({slot.name, tensor});
    uses_.push_back({.shape = tensor.sizes().vec()});
  }
  if (const auto number = walk.buffer_numbers.find(identity); number != walk.buffer_numbers.end()) {
    uses_[number->second].slots.push_back(slot);
    uses_[number->second].assigned |= assigned;
  } else if (assigned) {
    assigned_parameters_.push_back(slot);
  }
}

void ScriptState::set_training(bool training) {
  training_ = training;
  for (const ScriptSlot& slot : modes_) slot.set(training);
}

void ScriptState::begin_call(const MethodEffects& effects) {
  if (training_ && !sharing_.first.empty()) {
    fail_input(
        "the parameters '{0}' and '{1}' share their memory but are not tied, so training would "
        "part them; tie them with `{1} = {0}`, or give one a clone",
        sharing_.first, sharing_.second);
  }
  plain_.begin_call(effects);
  versions_.clear();
  for (const auto& [name, tensor] : parameters_) versions_.push_back(tensor._version());
  for (size_t i = 0; i < uses_.size(); ++i) {
    Buffer& use = uses_[i];
    if (training_ && !use.assigned) continue;
    const ScriptSlot& first = use.slots[0];
    if (first.original.isTensor()) {
      use.copy = buffers_[i].tensor.clone();
    } else {  // Reading a number back makes the host wait for an accelerator.
      use.copy = overwrites_unread(effects, first) ? first.original : buffers_[i].tensor.item();
    }
    for (const ScriptSlot& slot : use.slots) slot.set(use.copy);
  }
}

void ScriptState::commit_call(const MethodEffects& effects) {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].tensor._version() != versions_[i])
      fail_changed_parameter(parameters_[i].name);
  }
  for (const ScriptSlot& slot : assigned_parameters_) {
    if (!slot.get().is(slot.original)) fail_changed_parameter(slot.name);
  }
  plain_.commit_call(effects, training_);
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < uses_.size(); ++i) commit_buffer(i, effects);
}

void ScriptState::commit_buffer(size_t number, const MethodEffects& effects) {
  const auto& [name, kept] = buffers_[number];
  const Buffer& use = uses_[number];
  if (kept.requires_grad()) kept.detach_();  // It would keep every step's graph alive.
  if (!use.assigned) {
    if (kept.sizes() != at::IntArrayRef(use.shape)) fail_misshapen_buffer(name, kept, use.shape);
    return;
  }
  c10::IValue last = use.copy;
  for (const ScriptSlot& slot : use.slots) {
    if (slot.get().is(use.copy)) continue;
    last = slot.get();
    // A value that the method only leaves there is meant for another one, with its gradient.
    const bool lost = !training_ || (last.isTensor() && last.toTensor().requires_grad());
    if (lost && !effects.reads(slot.attribute())) plain_.note_dropped(slot, effects.method);
  }
  if (!training_) return;
  if (is_script_number(last)) {
    kept.fill_(last.toScalar());
    return;
  }
  if (!last.isTensor() || last.toTensor().sizes() != kept.sizes())
    fail_misshapen_buffer(name, last, use.shape);
  if (!c10::canCast(last.toTensor().scalar_type(), kept.scalar_type())) {
    fail_input("the call made the buffer '{}' {}, which {} cannot hold; register it with that type",
               name, Value(last.toTensor()).describe(), Value(kept).describe());
  }
  kept.copy_(last.toTensor());
}

void ScriptState::restore() const {
  for (const Buffer& use : uses_) {
    for (const ScriptSlot& slot : use.slots) slot.set(slot.original);
  }
  for (const ScriptSlot& slot : assigned_parameters_) slot.set(slot.original);
  plain_.restore();
}

}  // namespace lockstep
