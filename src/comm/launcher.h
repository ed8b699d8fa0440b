#pragma once

#include <string>

namespace lockstep {

/// What the environment says about how this process was started, before MPI has.
struct Launcher {
  std::string name;  ///< Empty if the process was started bare.
  int processes = 1;
  int index = 0;
  bool one_host = true;  ///< False where that is not known.
};

Launcher find_launcher();

}  // namespace lockstep
