#pragma once

#include <string>
#include <vector>

#include "core/files.h"
#include "nn/network.h"
#include "recipe/network.h"

namespace lockstep {

/// Returns a network's parameters and then its buffers, like PyTorch's `state_dict`.
NamedTensors state_of(const Network& network);

struct LoadOptions {
  std::string prefix;
  std::vector<std::string> skip;
  /// Whether frozen weights that the factory no longer gives may come from the run's copy.
  bool use_frozen_copy = true;
};

/// Fills the network from safetensors, as `SafetensorsSet` finds them, and returns the keys that it
/// loaded. Every missing, unexpected or misshapen key outside `skip` is listed in one `InputError`,
/// before anything changes. A key that `architecture` ignores is not unexpected, and one that it
/// omits is not missing. A frozen weight that a checkpoint leaves out must have its digest.
std::vector<std::string> load_weights(const Network& network, const Architecture& architecture,
                                      const fs::path& file, const LoadOptions& options = {});

}  // namespace lockstep
