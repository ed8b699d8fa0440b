#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <cstdlib>
#include <optional>
#include <sstream>
#include <string>

namespace lockstep {

/// One launch of the ranks by a supervisor, which describes it to them in their environment.
struct Attempt {
  static constexpr const char* kVariable = "LOCKSTEP_ATTEMPT";

  std::string supervisor;  ///< A random word that tells this supervisor from all others.
  int64_t restart = 0;     ///< The number of launches that it made before this one.
  double job_began = 0;    ///< The Unix time of its first launch.
  double launched = 0;     ///< The Unix time of this one.

  /// Returns the value of `kVariable`, which has no spaces, since launchers pass it to shells.
  std::string text() const {
    return fmt::format("{}:{}:{:.3f}:{:.3f}", supervisor, restart, job_began, launched);
  }

  /// Returns nothing in a process that has no supervisor.
  static std::optional<Attempt> of_this_process() {
    const char* text = std::getenv(kVariable);  // NOLINT(concurrency-mt-unsafe)
    std::istringstream fields(text != nullptr ? text : "");
    Attempt attempt;
    char colon = 0;
    std::getline(fields, attempt.supervisor, ':');
    fields >> attempt.restart >> colon >> attempt.job_began >> colon >> attempt.launched;
    return fields ? std::optional(attempt) : std::nullopt;
  }
};

}  // namespace lockstep
