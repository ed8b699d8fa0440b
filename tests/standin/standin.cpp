#include "standin/standin.h"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>

namespace lockstep::standin {

void report_fault(std::string_view kind, const std::string& detail) {
  fmt::print(stderr, "stand-in: {}: {}\n", kind, detail);
  std::fflush(nullptr);
  std::_Exit(kFaultExitCode);
}

int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : otherwise;
}

int gpu_count() {
  static const auto count = static_cast<int>(setting("STANDIN_GPUS", 4));
  return count;
}

int64_t memory_bytes() {
  static const int64_t bytes = setting("STANDIN_MEMORY_MB", 80'000) << 20;
  return bytes;
}

int world_rank() {
  return static_cast<int>(setting("OMPI_COMM_WORLD_RANK", 0));
}

}  // namespace lockstep::standin
