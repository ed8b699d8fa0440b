#pragma once

#include <sys/types.h>

#include <vector>

namespace lockstep {

/// Lists the living processes below one, parents first.
std::vector<pid_t> descendants_of(pid_t process);

}  // namespace lockstep
