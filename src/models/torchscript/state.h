#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/tensor/value.h"
#include "models/torchscript/attributes.h"

namespace lockstep {

/// How a module's `state_dict` differs from its parameters and buffers, which have tied ones once.
struct StateDictNames {
  std::map<std::string, std::string> aliases;  ///< The first name for each further name.
  std::set<std::string> omitted;               ///< Names that PyTorch does not save.
  std::set<std::string> numbers;               ///< The omitted names that are Python numbers.
};

/// All that a TorchScript module holds, in the form that `Network` promises: tensors that keep
/// their identity, and that only a call in training mode changes.
///
/// Note [buffer copies]. A module may assign a new tensor to a buffer while autograd still needs
/// the old one, and may change buffers in eval mode, where the ranks make different calls. So such
/// a call gets copies, and only in training mode is their last value kept. A number that a method
/// assigns to is carried in a buffer in the same way. `PlainAttributes` has all the rest.
class ScriptState {
 public:
  /// Gives every floating-point tensor the type of `options`, and every parameter and buffer
  /// memory of its own. `unsaved` names the buffers that are not persistent.
  ScriptState(const ScriptObject& module, const AssignedAttributes& assigned,
              const std::set<std::string>& unsaved, const at::TensorOptions& options);

  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& buffers() const { return buffers_; }
  const StateDictNames& names() const { return names_; }

  void set_training(bool training);
  bool training() const { return training_; }

  /// Prepares for a call. Throws `InputError` if the call could not be right.
  void begin_call(const MethodEffects& effects);
  /// Keeps the buffers of a call that succeeded. Throws `InputError` if it changed other state.
  void commit_call(const MethodEffects& effects);
  /// Puts the original tensors back into the module. It must follow every call.
  void restore() const;

 private:
  struct Buffer {
    std::vector<ScriptSlot> slots;  // A tied buffer has several slots.
    bool assigned = false;
    std::vector<int64_t> shape;
    c10::IValue copy;  // The value that the running call was given.
  };
  struct Walk;

  void visit(const ScriptObject& module, const std::string& prefix, Walk& walk);
  void add_tensor(const ScriptSlot& slot, bool assigned, Walk& walk);
  void commit_buffer(size_t number, const MethodEffects& effects);

  NamedTensors parameters_;
  NamedTensors buffers_;
  StateDictNames names_;
  std::vector<Buffer> uses_;  // The use of each of `buffers_`.
  std::vector<ScriptSlot> modes_;
  std::vector<ScriptSlot> assigned_parameters_;
  PlainAttributes plain_;
  std::pair<std::string, std::string> sharing_;  // Two parameters on one memory, if there are any.
  std::vector<int64_t> versions_;                // The parameters' versions before the call.
  bool training_ = true;
};

}  // namespace lockstep
