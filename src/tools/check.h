#pragma once

#include <string>
#include <vector>

#include "core/files.h"

namespace lockstep {

struct CheckRequest {
  fs::path recipe;  ///< A recipe, or a run whose recipe is checked.
  std::vector<std::string> overrides;
  int64_t ranks = 1;
  bool no_files = false;  ///< Opens no store or weights, and takes shapes from the recipe.
  fs::path preview;       ///< If set, the first training samples are drawn there: see preview.h.
};

/// Finds, on one CPU process, what would stop the run: an `InputError`. Otherwise returns a report
/// of the data flow, the parameters and the memory.
std::string check_recipe(const CheckRequest& request);

}  // namespace lockstep
