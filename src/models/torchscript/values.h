#pragma once

// These functions convert between the engine's values and TorchScript's.

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <string>
#include <vector>

#include "core/tensor/result_choice.h"
#include "core/tensor/value.h"

namespace lockstep {

/// For each argument that is a dict, the keys under which the items of a list are passed.
using DictKeys = std::map<std::string, std::vector<std::string>>;

/// Returns one value for each of a method's arguments after `self`, of the type that it declares.
/// An argument that is absent or none takes its default. A number that must be a tensor is put on
/// `device`. Throws an `InputError` that shows the method's signature.
std::vector<c10::IValue> script_arguments(const c10::FunctionSchema& method, const Values& given,
                                          const DictKeys& keys, at::Device device);

/// Returns the results that `choice` names. Where it does not apply, they are the items of a tuple,
/// list or dict, or else the one value. Within a result, a dict with string keys stays a dict, and
/// any other container becomes a list.
Values script_results(const c10::IValue& returned, const ResultChoice& choice);

}  // namespace lockstep
