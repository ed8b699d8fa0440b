#pragma once

#include <functional>
#include <string>

#include "comm/communicator.h"
#include "core/error.h"

/// An exception on one rank ends the others at once. These turn a failure that leaves the run's
/// state whole, such as a bad block of a store, into one that all ranks share, so that they can
/// save before they end.
namespace lockstep {

/// Every rank throws this at the same point, so collectives still work.
class SharedFault : public Error {
 public:
  /// Takes what `attempt` returned on some rank.
  explicit SharedFault(const std::string& fault)
      : Error(fault.substr(1), static_cast<ExitCode>(fault[0])) {}
};

/// Runs `work`, which must make no collective call. Returns its `Error`, or its lack of memory, as
/// bytes to send to the other ranks; empty if it succeeds.
std::string attempt(const Communicator& comm, const std::function<void()>& work);

/// Collective. The same, but every rank throws the first rank's failure as a `SharedFault`.
void attempt_together(Communicator& comm, const std::function<void()>& work);

/// Runs `work`, and turns a lack of memory into an `Error` that says what would need less.
void explain_lack_of_memory(const std::function<void()>& work);

}  // namespace lockstep
