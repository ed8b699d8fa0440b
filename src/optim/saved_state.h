#pragma once

#include "optim/optimizer.h"

namespace lockstep {

/// Reads a native optimiser's `state`, whose names are "PARAMETER.ARRAY", in place. A parameter
/// that the file lacks, or that another rule has updated, keeps its fresh state. A file that is
/// handed over must fit, or this throws an `InputError`. It is not collective.
void load_state_by_name(const SafetensorsFile& file, StateSource source, const NamedTensors& state);

}  // namespace lockstep
