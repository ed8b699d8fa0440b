#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "supervisor/system.h"

namespace lockstep::supervisor {

/// The command line of lockstep-run, which `usage` explains.
struct Options {
  bool help = false;
  /// --copy-self writes this program to standard output, for a host that has it only in a
  /// container.
  bool copy_self = false;
  std::optional<int64_t> ranks;
  std::string hostfile;
  std::string program;  ///< Its absolute path.
  Words arguments;
  bool uses_srun = false;
  int64_t restarts = 3;
  int64_t spares = 0;
  int64_t min_ranks = 1;
  int64_t host_timeout = 20;  ///< In seconds.
  std::string outcome_file;
};

std::string usage(const std::string& name);

/// Throws an `InputError` for a mistake. `words` leaves out the program's own name.
Options parse_options(const Words& words);

}  // namespace lockstep::supervisor
