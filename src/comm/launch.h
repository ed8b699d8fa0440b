#pragma once

#include <functional>

#include "core/error.h"

namespace lockstep {

class Communicator;

/// Starts MPI, runs `body` on this rank and ends MPI; once in a process. Ranks above 0 are quiet.
///
/// Every rank returns the same code. An exception on any or all ranks, a rank's death and a wait
/// that outlasts the timeout each become one printed message. The other ranks' waits then throw, so
/// that they unwind; a rank that is still computing a moment later exits without returning.
/// Processes that a launcher started together, but that MPI does not join, are refused.
ExitCode run_on_ranks(const std::function<ExitCode(Communicator&)>& body);

/// Whether mpirun or srun started this process as one of several. Does not start MPI.
bool launched_on_several_ranks();

}  // namespace lockstep
