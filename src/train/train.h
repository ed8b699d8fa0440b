#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace lockstep {

class Communicator;

struct TrainRequest {
  fs::path recipe;  ///< Empty for that of `run`, or else of `from`.
  std::vector<std::string> overrides;
  fs::path run;
  fs::path from;  ///< Once `run` has a checkpoint, only the one that began it may be repeated.
  std::optional<int64_t> stop_at;
  bool accept_changes = false;
  std::string profile;  ///< "A:B", or empty.
};

/// Collective. Starts or resumes the run, and returns only once its last checkpoint is durable.
ExitCode train(const TrainRequest& request, Communicator& comm);

}  // namespace lockstep
