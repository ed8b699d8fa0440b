#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace lockstep {

/// The process's exit code. Batch scripts requeue on `kFailed` and `kContinue` only.
enum class ExitCode : int {
  kFinished = 0,
  kFailed = 1,
  kBadInput = 2,
  kDiverged = 3,
  kContinue = 75,
};

/// A failure whose text is written for the user: the place, the rule, the value found, the cure.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, ExitCode code = ExitCode::kFailed)
      : std::runtime_error(message), code_(code) {}
  ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

/// The command, recipe or input is wrong, so trying again would not help.
class InputError : public Error {
 public:
  explicit InputError(const std::string& message) : Error(message, ExitCode::kBadInput) {}
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> text, Args&&... args) {
  throw Error(fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail_input(fmt::format_string<Args...> text, Args&&... args) {
  throw InputError(fmt::format(text, std::forward<Args>(args)...));
}

/// Returns the exception's text, without the stack trace that LibTorch appends to its own.
std::string message_of(const std::exception& error);

/// Returns an `Error`'s own code, and `kFailed` for anything else.
ExitCode exit_code_of(const std::exception& error);

}  // namespace lockstep
