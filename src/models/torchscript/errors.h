#pragma once

#include <exception>
#include <string>

namespace lockstep {

/// Tells whether the error's type says that memory, a device or the system failed, and not the
/// module.
bool is_machine_failure(const std::exception& error);

/// Finds the innermost "FILE:LINE" of the user's own Python in the stack that a trace records for
/// an operator, or "" if it has none.
std::string users_line_in_trace(const std::string& stack);

/// Cuts the TorchScript interpreter's two tracebacks down to the cause and the innermost line of
/// the user's own Python. Any other text is returned as it is.
std::string shorten_script_error(const std::string& message);

/// Says why LibTorch could not load a file, and what to do about it, given its message.
std::string explain_load_failure(const std::string& message);

}  // namespace lockstep
