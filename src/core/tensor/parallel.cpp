#include "core/tensor/parallel.h"

#include <ATen/Parallel.h>

namespace lockstep {

void parallel_ranges(int64_t count, int64_t grain,
                     const std::function<void(int64_t, int64_t)>& work) {
  at::parallel_for(0, count, grain, work);
}

}  // namespace lockstep
