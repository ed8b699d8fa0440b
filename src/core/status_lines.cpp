#include "core/status_lines.h"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>

#include "core/text.h"

namespace lockstep {

bool is_supervised() {
  const char* value = std::getenv("LOCKSTEP_SUPERVISED");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "1";
}

void tell_supervisor(std::string_view what, std::string_view value) {
  if (is_supervised())
    std::fputs(fmt::format("lockstep-status: {} {}\n", what, printable(value)).c_str(), stderr);
}

}  // namespace lockstep
