#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

struct Gpu {
  std::string id;  ///< The GPU's UUID, as nvidia-smi prints it.
  std::string name;
  std::string compute_capability;
  std::string pci_address;  ///< Its name in /sys/bus/pci/devices, such as "0000:3b:00.0".
  int64_t memory_bytes = 0;
};

/// The GPUs that this process can use, by CUDA's index.
struct GpuSurvey {
  std::vector<Gpu> gpus;
  std::string why_none;
};
GpuSurvey survey_gpus();

/// Whether this LibTorch was built for an accelerator, whatever the host has.
bool built_for_gpus();

/// Says which version of CUDA LibTorch uses, and the newest that the driver supports.
std::string describe_cuda();

/// Makes the GPU of this index in the survey the calling thread's current device, and returns it.
c10::Device use_gpu(int index);

}  // namespace lockstep
