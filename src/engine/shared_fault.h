#pragma once

#include <functional>
#include <string>

#include "comm/communicator.h"
#include "core/error.h"

/// An exception on one rank ends the others at once. The functions here let all ranks learn of
/// a failure that leaves the run's state whole, such as a bad block of a store, and save first.
namespace lockstep {

/// One rank's error, in a form that can be sent to the others. An empty message means success.
struct RankFault {
  std::string message;
  ExitCode code = ExitCode::kFailed;
  bool failed() const { return !message.empty(); }
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RankFault, message, code)
};

/// Every rank throws this at the same point, so collectives still work.
class SharedFault : public Error {
 public:
  explicit SharedFault(const RankFault& fault) : Error(fault.message, fault.code) {}
};

/// Runs `work`, which must make no collective call, and returns its `Error` or lack of memory.
RankFault capture_fault(const Communicator& comm, const std::function<void()>& work);

/// Collective. Throws the lowest failed rank's fault on every rank, as a `SharedFault`.
void throw_if_any_failed(Communicator& comm, const RankFault& mine);

/// Runs `work`, and turns a lack of memory into an `Error` that says what would need less.
void explain_lack_of_memory(const std::function<void()>& work);

}  // namespace lockstep
