#include "core/error.h"

#include <new>

namespace lockstep {

std::string message_of(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return "out of memory";
  std::string text = error.what();
  if (const size_t trace = text.find("\nException raised from "); trace != std::string::npos) {
    text.resize(trace);
  }
  return text;
}

ExitCode exit_code_of(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr ? ours->code() : ExitCode::kFailed;
}

}  // namespace lockstep
