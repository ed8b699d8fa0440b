#pragma once

// The stand-in learns where steps begin and end from the profiler's scopes named "step N".

#include <string>
#include <string_view>

namespace lockstep::standin {

void follow_steps();

void count_operator(const std::string& name);

/// Reports a fault if the calling thread is making a step, after the warm-up.
void forbid_wait_in_step(std::string_view what);

/// Whether STANDIN_FAULT asks for this kind of fault on this rank, and its step has begun.
bool fault_is_due(std::string_view kind);

}  // namespace lockstep::standin
