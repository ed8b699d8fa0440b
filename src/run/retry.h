#pragma once

#include <cerrno>
#include <chrono>
#include <thread>

#include "core/error.h"
#include "core/files.h"

namespace lockstep {

/// Runs `operation`, which calls std::filesystem and may be repeated, again for about a second
/// while it fails. A lasting failure is an `Error`, never an `InputError`.
template <class Operation>
void retry_file_operation(const Operation& operation) {
  using std::chrono::milliseconds;
  for (milliseconds pause(50);; pause *= 4) {
    try {
      return operation();
    } catch (const fs::filesystem_error& error) {
      const bool forbidden = error.code().value() == EACCES;
      if (forbidden || pause > milliseconds(1000)) {
        throw Error(
            fmt::format("cannot use {}: {}", error.path1().string(), error.code().message()),
            forbidden ? ExitCode::kBadInput : ExitCode::kFailed);
      }
      std::this_thread::sleep_for(pause);
    }
  }
}

}  // namespace lockstep
