#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

/// What one rank finds.
struct GpuSight {
  std::string host;
  int local_rank = 0;
  std::vector<std::string> ids;  ///< Of the visible GPUs; unique across hosts.
  std::string why_none;

  std::string encode() const;
  static GpuSight decode(const std::string& bytes);
};

/// Each rank's GPU, as an index into its `ids`; empty if the job is to use the CPU. `choice` is
/// "auto", "cpu" or "cuda". A rank without a GPU, or two on one, is an `InputError`.
std::vector<int> choose_gpus(const std::string& choice, const std::vector<GpuSight>& ranks);

}  // namespace lockstep
