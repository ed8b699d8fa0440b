#pragma once

#include <cstdint>
#include <span>

namespace lockstep {

/// Returns the least number of substitutions, insertions and deletions that turn `a` into `b`
/// (Levenshtein, 1965). Its time is the product of their lengths.
int64_t edit_distance(std::span<const int32_t> a, std::span<const int32_t> b);

}  // namespace lockstep
