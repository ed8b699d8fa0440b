#pragma once

// The build takes these from cuda/ or from no_cuda/.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace at {
class Tensor;
}  // namespace at

namespace lockstep {

class Communicator;
class Request;
struct Reduction;

struct Gpu {
  std::string id;  ///< Its UUID.
  std::string name;
  int64_t memory_bytes = 0;
};

/// The GPUs that this process can use, by CUDA's index.
struct GpuSurvey {
  std::vector<Gpu> gpus;
  std::string why_none;
};
GpuSurvey survey_gpus();

/// CUDA and NCCL as built, and the driver as needed and as found; empty in the CPU flavour.
struct GpuSoftware {
  std::string name;
  std::string version;
};
std::vector<GpuSoftware> gpu_software();

/// The ranks' GPUs, joined by NCCL.
class GpuGroup {
 public:
  /// Abandons whatever is under way, unless `close` was called.
  virtual ~GpuGroup() = default;
  /// As `Communicator::all_reduce`. The parts are read after the current stream's work so far.
  virtual std::unique_ptr<Request> all_reduce(std::vector<at::Tensor> parts,
                                              const Reduction& reduction) = 0;
  virtual void set_timeout(double seconds) = 0;
  /// Collective.
  virtual void close() = 0;
};

/// Collective. Also makes GPU `index` the calling thread's current device.
std::unique_ptr<GpuGroup> join_gpus(Communicator& communicator, int index, double timeout_seconds);

}  // namespace lockstep
