#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <string>
#include <vector>

#include "models/torchscript/effects.h"

namespace lockstep {

/// One attribute of one module, with the value that it had when the file was loaded.
struct ScriptSlot {
  ScriptObject owner;
  size_t index;
  std::string name;  ///< The attribute's name, after the path of its module.
  c10::IValue original;

  const c10::IValue& get() const { return owner->getSlot(index); }
  void set(c10::IValue value) const { owner->setSlot(index, std::move(value)); }
  ClassAttribute attribute() const;
};

/// The attributes that neither a checkpoint nor a `state_dict` holds: unregistered tensors, lists,
/// dicts and so on. Every call starts from their values in the file. A call may use them as
/// scratch space, but a module that carries something in one to a later call is refused.
class PlainAttributes {
 public:
  /// `assigned` says whether any method assigns to it.
  void add(ScriptSlot slot, bool assigned);

  /// Prepares for a call. Throws `InputError` if it would read what another method could not keep.
  void begin_call(const MethodEffects& effects);
  /// Ends a call that succeeded. Throws `InputError` if, in training, the call has changed state.
  void commit_call(const MethodEffects& effects, bool training);
  /// Gives the attributes their original values again. It must follow every call.
  void restore() const;

  /// Records that `method` left a value in `slot` for other methods, and that it was not kept.
  void note_dropped(const ScriptSlot& slot, const std::string& method);

 private:
  struct Entry {
    ScriptSlot slot;
    ClassAttribute attribute;
    int64_t version = 0;  // A tensor's version counter before the call.
  };
  struct Dropped {
    std::string name;
    std::string method;
  };

  std::vector<Entry> entries_;
  std::map<ClassAttribute, Dropped> dropped_;
};

}  // namespace lockstep
