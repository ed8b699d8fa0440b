#pragma once

// What is read from, and changed in, a loaded module's code before its first call.

#include <c10/core/Device.h>

#include "models/torchscript/effects.h"

namespace lockstep {

struct GraphChanges {
  at::Device device;  ///< Takes the place of the device that a trace was made on.
  /// Has 2-D convolutions call those of convolutions.h, and `view`s copy where the layout needs it.
  bool channels_last = false;
  bool winograd = false;
};

/// Changes every function in the module's file, and returns the attributes that any assigns to.
AssignedAttributes prepare_graphs(const ScriptObject& module, const GraphChanges& changes);

}  // namespace lockstep
