#pragma once

// A loaded module's code is inspected and rewritten before its first call.

#include <c10/core/Device.h>

#include "models/torchscript/effects.h"

namespace lockstep {

struct GraphChanges {
  at::Device device;  ///< The device that replaces the one on which a trace was made.
  /// Whether 2-D convolutions use those of convolutions.h, and `view`s copy where they must.
  bool channels_last = false;
};

/// Changes every function in the module's file, and returns the attributes that any assigns to.
AssignedAttributes prepare_graphs(const ScriptObject& module, const GraphChanges& changes);

}  // namespace lockstep
