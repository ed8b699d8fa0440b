#pragma once

#include "core/tensor/value.h"

namespace lockstep::python {

/// The engine's half of `lockstep.pack`. It takes the handle of a reader
/// (python/lockstep/packing/reader.py), and returns the text of the store's manifest.
///
/// It is collective under a launcher. There a failure is printed, and its exit code is returned.
Value pack_entry(const Values& arguments);

}  // namespace lockstep::python
