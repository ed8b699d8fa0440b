#pragma once

#include <vector>

#include "kernels/kernel_choice.h"

namespace lockstep::testing {

/// What this processor runs, and AVX-512's shapes in portable code, so that any machine tests them.
std::vector<const kernels::KernelSet*> tested_kernel_sets();

}  // namespace lockstep::testing
