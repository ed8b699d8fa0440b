#pragma once

#include <string>

#include "core/tensor/value.h"

namespace lockstep::python {

/// Runs one of the functions that `lockstep.engine.call` names. The caller does not hold the GIL.
Value call_entry(const std::string& name, const Values& arguments);

}  // namespace lockstep::python
