// This is the only part of the CUDA kernels that nvcc must compile; see Note [CUDA kernels].

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <limits>

#include "kernels/gpu/kernel.h"

namespace lockstep::gpu {
namespace {

struct GpuWarp : Lane {
  template <class Term, class How>
  LOCKSTEP_ANYWHERE auto reduce(int64_t count, const Term& term, How how) const {
    auto result = Lane::reduce(count, term, how);
#ifdef __CUDA_ARCH__
    for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
      result = how(result, __shfl_xor_sync(0xffffffffU, result, distance));
    }
#endif
    return result;
  }
};

template <class T, class Work>
__global__ void __launch_bounds__(kBlockThreads) run_jobs(const Work work, int64_t jobs) {
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t job = job_of(blockIdx.x, thread);
  // A warp stays or leaves as a whole, as its shuffles need.
  if (job < jobs) work.template run<T>(job, GpuWarp{{thread % kWarpLanes}});
}

template <class T, class Work>
void queue(const Work& work) {
  const int64_t blocks = blocks_for(work.jobs());
  if (blocks == 0) return;
  TORCH_CHECK(blocks <= std::numeric_limits<int32_t>::max(), "a kernel cannot have ", blocks,
              " blocks");
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  run_jobs<T><<<static_cast<unsigned>(blocks), kBlockThreads, 0, stream>>>(work, work.jobs());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace

void launch_on_gpu(const Kernel& kernel, bool wide, int index) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(index));
  std::visit([&](const auto& work) { wide ? queue<double>(work) : queue<float>(work); }, kernel);
}

}  // namespace lockstep::gpu
