#include "engine/shared_fault.h"

#include <c10/util/Exception.h>

#include <new>

namespace lockstep {

RankFault capture_fault(const Communicator& comm, const std::function<void()>& work) {
  try {
    explain_lack_of_memory(work);
    return {};
  } catch (const Error& error) {
    const std::string place =
        comm.size() > 1 ? fmt::format("rank {} on {}: ", comm.rank(), comm.host()) : "";
    return {place + error.what(), error.code()};
  }
}

void throw_if_any_failed(Communicator& comm, const RankFault& mine) {
  for (const RankFault& fault : comm.all_gather(mine)) {
    if (fault.failed()) throw SharedFault(fault);
  }
}

void explain_lack_of_memory(const std::function<void()>& work) {
  constexpr const char* kAdvice =
      "out of memory. A smaller run.micro_batch needs less, and each step keeps its samples; a "
      "run that has a checkpoint takes it with --accept-changes. networks.NAME.recompute = true "
      "needs less too";
  try {
    work();
  } catch (const c10::OutOfMemoryError& error) {
    fail("{}.\n  {}", kAdvice, error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    fail("{}", kAdvice);
  }
}

}  // namespace lockstep
