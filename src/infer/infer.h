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
  std::string task;  ///< The task's name; empty for the default task.
  std::vector<std::string> overrides;
  std::vector<std::string> inputs;  ///< Each input is written KEY=PATH.
  fs::path out;
  int64_t seed = 0;
  int64_t count = 1;
  bool ema = false;
  bool raw = false;
  bool overwrite = false;  ///< Whether results that are already there are made again.
  // Unless they are empty, these replace the keys `size`, `overlap` and `align` of `window`.
  std::string window;
  std::string overlap;
  std::optional<int64_t> align;
};

/// Runs a task on every combination of its inputs' files that has no result from it yet. A file
/// that fails is reported and the others go on. It is collective if `comm` is given, and the ranks
/// then divide the files.
ExitCode infer(const InferRequest& request, Communicator* comm);

}  // namespace lockstep
