#pragma once

#include "comm/communicator.h"
#include "tools/check.h"

namespace lockstep {

/// Collective. Trains the recipe's first steps under one changed setting after another, for about
/// `seconds` in all, and writes no file. Rank 0 prints each trial, and then the settings to use.
void tune_recipe(const CheckRequest& request, double seconds, Communicator& comm);

}  // namespace lockstep
