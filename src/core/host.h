#pragma once

#include <sched.h>

#include <cstdint>
#include <filesystem>
#include <string>

namespace lockstep {

/// Returns this machine's name.
std::string host_name();

/// Returns the cores on which the calling thread may run; all of them, if the system will not say.
cpu_set_t allowed_cores();

/// Returns the most bytes that this process has had resident, or 0 if the system will not say.
int64_t peak_resident_bytes();

/// Returns the file that holds lockstep's code: the program, or Python's extension module.
std::filesystem::path program_file();

}  // namespace lockstep
