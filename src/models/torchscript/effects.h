#pragma once

#include <ATen/core/ivalue.h>

#include <set>
#include <string>
#include <utility>

#include "models/torchscript/trace_faults.h"

namespace lockstep {

using ScriptObject = c10::intrusive_ptr<c10::ivalue::Object>;
/// An attribute of every module of one class.
using ClassAttribute = std::pair<const c10::Type*, std::string>;
using AssignedAttributes = std::set<ClassAttribute>;
/// An attribute of one module.
using ModuleAttribute = std::pair<const c10::ivalue::Object*, std::string>;

/// What a method, with all that it calls, may do to the attributes of a module and its submodules.
struct MethodEffects {
  std::string method;
  /// The attributes that the method may read before it assigns them, so that earlier calls matter.
  std::set<ClassAttribute> read;
  /// The attributes whose tensor, container or object the method may change in place.
  std::set<ClassAttribute> mutated;
  /// The attributes that the method assigns on every path.
  std::set<ModuleAttribute> overwritten;
  /// Whether the method calls code that is chosen only at run time, and so may read anything.
  bool opaque = false;
  TraceFaults trace;

  bool reads(const ClassAttribute& attribute) const { return opaque || read.contains(attribute); }
};

/// Reads the code of `method`, and for "forward" that of the module's hooks. It runs nothing.
MethodEffects find_effects(const ScriptObject& module, const std::string& method);

}  // namespace lockstep
