#pragma once

#include <functional>
#include <string>

#include "core/error.h"

namespace lockstep {

class Communicator;

/// Starts MPI, runs `body` on this rank and ends MPI, which a process can do only once. But where
/// Python is connected, a job that no rank fails leaves MPI running for the next, until `end_mpi`.
///
/// Only rank 0 logs, and every rank returns the same code. An exception on any rank, a rank's death
/// and a wait that outlasts the timeout each become one printed message. The other ranks' waits
/// then throw, so that they unwind; a rank that still computes a moment later exits instead.
/// Processes that a launcher started together, but that MPI does not join, are refused.
ExitCode run_on_ranks(const std::function<ExitCode(Communicator&)>& body);

/// Collective. Ends MPI if it is running.
void end_mpi();

/// A `Launcher` says how this process was started, from the environment alone and without MPI.
struct Launcher {
  std::string name;  ///< The name is empty if no launcher started the process.
  int processes = 1;
  int index = 0;
  bool one_host = true;  ///< Whether all processes are known to be on one host.
};
Launcher find_launcher();

/// Whether mpirun or srun started this process as one of several. It does not start MPI.
bool launched_on_several_ranks();

/// Returns a text such as "Open MPI v5.0.11", without starting MPI.
std::string mpi_version();

}  // namespace lockstep
