#pragma once

#include <string>

#include "comm/communicator.h"
#include "recipe/recipe.h"

namespace lockstep {

/// How one rank computes.
struct Machine {
  int64_t threads = 1;
  int64_t loader_threads = 1;
  /// What exact mode's bits depend on: the kind of device, the build, the threads and the kernels.
  std::string platform;
};

/// Sets this process's threads, allocator and numerics for the run. It is not collective.
void set_up_process(const RunOptions& run, int64_t threads, bool on_cpu);

/// Leaves memory and operators to PyTorch again, for a script that goes on after a run.
void restore_process();

/// Calls `set_up_process` in a process that has no other ranks, and returns the device to use.
at::Device set_up_alone(const RunOptions& run);

/// Collective. Chooses the device, divides the cores among the ranks that may use the same ones,
/// and calls `set_up_process`.
Machine set_up_machine(const RunOptions& run, Communicator& comm);

/// Collective. Does what `set_up_machine` does, on the device that has been chosen already.
Machine adapt_machine(const RunOptions& run, Communicator& comm);

/// Returns this process's peak memory in bytes: the GPU's, or on the CPU the resident set.
int64_t peak_memory(at::Device device);

}  // namespace lockstep
