#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace lockstep {

class Communicator;

struct InferRequest {
  fs::path source;   ///< A run, a checkpoint, or a recipe that states its networks' `weights`.
  std::string task;  ///< Empty for the default.
  std::vector<std::string> overrides;
  std::vector<std::string> inputs;  ///< KEY=PATH
  fs::path out;
  int64_t seed = 0;
  int64_t count = 1;
  bool ema = false;
  bool raw = false;
};

/// Runs a task on every combination of its inputs' files. A file that fails is reported and the
/// others go on. Collective if `comm` is given; they then share the work.
ExitCode infer(const InferRequest& request, Communicator* comm);

}  // namespace lockstep
