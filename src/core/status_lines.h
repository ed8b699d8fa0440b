#pragma once

#include <string_view>

namespace lockstep {

/// Whether a supervisor started this process, and reads its standard error.
bool is_supervised();

/// Tells the supervisor, if there is one, such as ("step", "100"). docs/recovery.md lists the
/// lines. It may be called from any thread.
void tell_supervisor(std::string_view what, std::string_view value);

}  // namespace lockstep
