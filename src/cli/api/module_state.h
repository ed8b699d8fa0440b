#pragma once

#include <torch/nn/module.h>

#include <map>
#include <string>
#include <vector>

#include "core/tensor/value.h"

namespace lockstep {

/// Maps each further name of a tied tensor to its first name.
using Aliases = std::map<std::string, std::string>;

/// The parameters and buffers of a user's torch::nn::Module, in the form that `Network` promises.
///
/// LibTorch's registry holds a tensor, and not the member that it was stored in. Assigning to the
/// member, to tie it or to update it, leaves the registry with a tensor that nothing uses. That
/// shows in the tensor's count of owners.
class ModuleState {
 public:
  /// Moves the module to the device and type of `options`, and adds its ties to `aliases`. Throws
  /// `InputError` for a tie that it cannot follow.
  ModuleState(torch::nn::Module& module, const at::TensorOptions& options, Aliases& aliases);

  const NamedTensors& parameters() const { return parameters_; }
  /// The buffers include frozen parameters, so that those are saved and never updated.
  const NamedTensors& buffers() const { return buffers_; }

  /// Prepares for a call of the module. With `to_undo`, it copies the buffers.
  void begin_call(bool to_undo);
  /// Throws `InputError` if the call has changed a parameter or assigned to a member.
  void check_call() const;
  /// Gives the buffers the values that `begin_call` copied.
  void undo_call() const;

 private:
  struct Registered {
    std::string name;
    at::Tensor tensor;  // The module's own tensor.
    bool is_parameter;
    size_t owners = 0;  // A buffer's use count when the module was built.
    const void* memory = nullptr;
    int64_t version = 0;  // The tensor's version counter before the call.
  };

  NamedTensors parameters_;
  NamedTensors buffers_;
  std::vector<Registered> registered_;
  // The true buffers, with versions of their own so that graphs which saved one stay valid.
  std::vector<at::Tensor> live_;
  std::vector<at::Tensor> copies_;
};

}  // namespace lockstep
