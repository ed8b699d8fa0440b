#pragma once

namespace lockstep {

/// Sends this thread's calls of some of ATen's CPU operators to faster forms, whatever network
/// makes them, or undoes that. The forms stand below autograd and keep ATen's layouts, so every
/// derivative and every view works as before. No other thread may be calling an operator meanwhile.
void use_tuned_operators(bool on);

}  // namespace lockstep
