#pragma once

#include <sched.h>

#include <string>

namespace lockstep {

/// Returns this machine's name.
std::string host_name();

/// Returns the cores on which the calling thread may run; all of them, if the system will not say.
cpu_set_t allowed_cores();

}  // namespace lockstep
