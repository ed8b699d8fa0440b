#pragma once

#include <string>
#include <vector>

#include "comm/communicator.h"

namespace lockstep {

/// The GPUs that one rank can see.
struct VisibleGpus {
  std::string host;
  int local_rank = 0;
  std::vector<std::string> ids;  ///< The GPUs' ids, which are unique across hosts.
  std::string why_none;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(VisibleGpus, host, local_rank, ids, why_none)
};

/// Returns each rank's GPU as an index into its `ids`, or nothing for the CPU. `choice` is
/// "auto", "cpu" or "cuda". A rank without a GPU, or two on one, is an `InputError`.
std::vector<int> choose_gpus(const std::string& choice, const std::vector<VisibleGpus>& ranks);

/// Collective. Makes this rank's GPU from `choose_gpus` the calling thread's current device, and
/// binds the thread to the cores near it. Returns that device, or the CPU if no GPU is to be used.
at::Device select_device(Communicator& comm, const std::string& choice);

}  // namespace lockstep
