#include <stdexcept>

#include "kernels/gpu/kernel.h"

namespace lockstep::gpu {

void launch_on_gpu(const Kernel& /*kernel*/, bool /*wide*/, int /*index*/) {
  throw std::logic_error("this build has no CUDA kernels; `launch/setup cuda` makes one that has");
}

}  // namespace lockstep::gpu
