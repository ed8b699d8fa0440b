#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace lockstep {

class Communicator;

struct TrainRequest {
  fs::path recipe;  ///< If empty, the recipe of `run` is used, or else that of `from`.
  std::optional<std::string> recipe_text;  ///< It stands in place of `recipe`.
  std::vector<std::string> overrides;
  fs::path run;
  fs::path from;  ///< The checkpoint to begin from; a resumed run must name the same or none.
  std::optional<int64_t> stop_at;
  bool accept_changes = false;
  std::string profile;  ///< The steps to profile as "A:B", or empty.
};

/// Collective. Starts or resumes the run, and returns only once its last checkpoint is durable.
ExitCode train(const TrainRequest& request, Communicator& comm);

}  // namespace lockstep
