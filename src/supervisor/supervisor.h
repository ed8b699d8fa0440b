#pragma once

#include "supervisor/options.h"

namespace lockstep::supervisor {

/// Runs the program on its ranks, and starts a training run again after a failure, on the hosts
/// that still answer. Returns the last attempt's exit code. docs/recovery.md has the rules.
int supervise(const Options& options);

}  // namespace lockstep::supervisor
