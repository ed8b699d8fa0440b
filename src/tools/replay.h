#pragma once

#include <string>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace lockstep {

class Communicator;

struct ReplayRequest {
  fs::path run;
  int64_t step = 0;  ///< As the log and the metrics count: the first step is 1.
  std::vector<std::string> overrides;
  fs::path out;  ///< The state of the faulty micro-batch replaces whatever is in this file.
};

/// Collective. Reruns from the checkpoint before that step, without touching the run. Names the
/// step's first non-finite key, loss or gradient, and saves that micro-batch's state.
ExitCode replay(const ReplayRequest& request, Communicator& comm);

}  // namespace lockstep
