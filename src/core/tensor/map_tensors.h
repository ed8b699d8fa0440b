#pragma once

#include "core/tensor/value.h"

namespace lockstep {

/// Returns `values` with `change` applied to each tensor, in the order of `Value::tensors`.
template <class Change>
Values map_tensors(const Values& values, const Change& change);

/// Applies `change` to each tensor of one value, and keeps its lists and dicts as they are nested.
template <class Change>
Value map_value(const Value& value, const Change& change) {
  if (value.is_tensor()) return change(value.tensor());
  if (value.is_list()) return map_tensors(value.list(), change);
  if (!value.is_dict()) return value;
  Value::Dict changed;
  for (const auto& [key, item] : value.dict()) changed.emplace_back(key, map_value(item, change));
  return changed;
}

template <class Change>
Values map_tensors(const Values& values, const Change& change) {
  Values changed;
  for (const Value& value : values) changed.push_back(map_value(value, change));
  return changed;
}

}  // namespace lockstep
