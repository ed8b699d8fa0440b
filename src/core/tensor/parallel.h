#pragma once

#include <cstdint>
#include <functional>

namespace lockstep {

/// Splits 0..count-1 into ranges of at least `grain`, and runs `work(begin, end)` for each on
/// LibTorch's compute threads. Unlike at::parallel_for, it is parallel in a caller that was
/// compiled without OpenMP.
void parallel_ranges(int64_t count, int64_t grain,
                     const std::function<void(int64_t, int64_t)>& work);

}  // namespace lockstep
