#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/sum_tree.h"

namespace lockstep {

/// Adds `parts`, `bytes` of float32 or float64 each, as the plan says, and divides by `divisor`.
/// The parts do not overlap, and are overwritten. `result` may be one of them.
void sum_parts(const SumPlan& plan, const std::vector<std::byte*>& parts, size_t bytes,
               bool is_double, int64_t divisor, std::byte* result);

}  // namespace lockstep
