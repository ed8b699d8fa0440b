#pragma once

#include "config/options.h"

namespace lockstep {

/// The [log] table of a recipe.
struct LogOptions {
  int64_t every = 20;
  void declare(Options& options);
};

}  // namespace lockstep
