#include "models/torchscript/attributes.h"

#include <ATen/core/class_type.h>
#include <ATen/ops/equal.h>

#include <algorithm>

#include "core/error.h"

namespace lockstep {
namespace {

bool same_contents(const c10::IValue& before, const c10::IValue& after);

bool same_items(at::ArrayRef<c10::IValue> before, at::ArrayRef<c10::IValue> after) {
  return std::ranges::equal(before, after, same_contents);
}

// A cast, as in `self.mask = self.mask.to(x.dtype)`, changes nothing that a later call could miss.
bool same_contents(const c10::IValue& before, const c10::IValue& after) {
  if (before.is(after)) return true;
  if (before.isTensor() && after.isTensor()) {
    const at::Tensor& now = after.toTensor();
    return before.toTensor().defined() && now.defined() &&
           at::equal(before.toTensor().to(now.device(), now.scalar_type()), now);
  }
  if (before.isList() && after.isList()) return same_items(before.toListRef(), after.toListRef());
  if (before.isTuple() && after.isTuple()) {
    return same_items(before.toTupleRef().elements().asArrayRef(),
                      after.toTupleRef().elements().asArrayRef());
  }
  if (before.isObject() && after.isObject())
    return same_items(before.toObjectRef().slots(), after.toObjectRef().slots());
  if (before.isGenericDict() && after.isGenericDict()) {
    const auto old_entries = before.toGenericDict();
    const auto entries = after.toGenericDict();
    if (old_entries.size() != entries.size()) return false;
    for (const auto& entry : old_entries) {
      if (!entries.contains(entry.key()) || !same_contents(entry.value(), entries.at(entry.key())))
        return false;
    }
    return true;
  }
  return !before.isTensor() && !after.isTensor() && before == after;
}

int64_t version_of(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? value.toTensor()._version() : 0;
}

[[noreturn]] void fail_unkept_state(const ScriptSlot& slot) {
  fail_input(
      "the call changed '{}', which is no buffer, so checkpoints, exports and the other ranks "
      "would lack it; keep it in a tensor of a fixed shape, made in __init__ with "
      "self.register_buffer(\"{}\", ...)",
      slot.name, slot.attribute().second);
}

}  // namespace

ClassAttribute ScriptSlot::attribute() const {
  const c10::ClassTypePtr type = owner->type();
  return {type.get(), type->getAttributeName(index)};
}

void PlainAttributes::add(ScriptSlot slot, bool assigned) {
  const c10::IValue& value = slot.original;
  const bool can_change = value.isTensor() || value.isList() || value.isTuple() ||
                          value.isGenericDict() || value.isObject();
  if (!assigned && !can_change) return;
  ClassAttribute attribute = slot.attribute();
  entries_.push_back({std::move(slot), std::move(attribute)});
}

void PlainAttributes::begin_call(const MethodEffects& effects) {
  for (const auto& [attribute, dropped] : dropped_) {
    if (dropped.method == effects.method || !effects.reads(attribute)) continue;
    fail_input(
        "{} reads '{}', which {} has set, but a value cannot pass from call to call that way; "
        "return it from the one and pass it to the other, or do both in one method",
        effects.method, dropped.name, dropped.method);
  }
  for (Entry& entry : entries_) {
    entry.version = version_of(entry.slot.original);
    if (effects.mutated.contains(entry.attribute)) entry.slot.set(entry.slot.original.deepcopy());
  }
}

void PlainAttributes::commit_call(const MethodEffects& effects, bool training) {
  for (const auto& [slot, attribute, version] : entries_) {
    if (version_of(slot.original) != version) fail_unkept_state(slot);
    if (slot.get().is(slot.original)) continue;
    // Only what is read is compared, since that makes the host wait for an accelerator.
    const bool read = effects.reads(attribute);
    if (read && same_contents(slot.original, slot.get())) continue;
    if (read && training) fail_unkept_state(slot);
    note_dropped(slot, effects.method);
  }
}

void PlainAttributes::restore() const {
  for (const Entry& entry : entries_) entry.slot.set(entry.slot.original);
}

void PlainAttributes::note_dropped(const ScriptSlot& slot, const std::string& method) {
  dropped_.try_emplace(slot.attribute(), Dropped{slot.name, method});
}

}  // namespace lockstep
