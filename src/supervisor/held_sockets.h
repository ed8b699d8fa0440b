#pragma once

#include <map>
#include <vector>

#include "supervisor/system.h"

namespace lockstep::supervisor {

/// Keeps copies of a rank's TCP connections, so that they stay open when it dies.
///
/// Slurm kills a whole step when one task's connection to PMIx drops, and Open MPI aborts a rank
/// whose peer resets theirs. Either would end the survivors before they had saved. Where the system
/// forbids the copies, or Linux is older than 5.6, none is held.
class HeldSockets {
 public:
  /// Copies the new connections of these processes, and lets go of those that they have closed.
  void follow(const std::vector<pid_t>& processes);

 private:
  struct Held {
    Descriptor copy;  // It is closed for a socket that is no TCP connection.
    int looks_missed = 0;
  };
  std::map<std::string, Held> held_;  // By the name in /proc, such as "socket:[1234]".
};

}  // namespace lockstep::supervisor
