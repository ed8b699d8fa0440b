#pragma once

// The stand-in is a LibTorch backend whose "device" is host memory that the host cannot address.
// Operators run at once on the CPU, while it keeps the books that show what would go wrong on a
// GPU. These variables control it:
//
//   STANDIN_GPUS       how many GPUs the host has; 4 by default
//   STANDIN_MEMORY_MB  the memory of each
//   STANDIN_NAME       their model
//   STANDIN_WARM_UP    the steps of a process in which the host may wait for the device; 1 by
//   default STANDIN_FAULT      KIND:RANK:STEP, where KIND is hang-gpu, hang-link or fail-link
//   STANDIN_REPORT     a file to which rank 0 appends each step's operators, as a line of JSON

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::standin {

/// The exit code of a process in which the stand-in has caught a fault.
constexpr int kFaultExitCode = 70;

/// Prints the fault and ends the process. An exception could be swallowed, or be thrown in a
/// deleter.
[[noreturn]] void report_fault(std::string_view kind, const std::string& detail);

/// The whole number in an environment variable.
int64_t setting(const char* name, int64_t otherwise);

int gpu_count();
int64_t memory_bytes();
int world_rank();

}  // namespace lockstep::standin
