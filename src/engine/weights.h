#pragma once

#include <string>
#include <vector>

#include "core/files.h"
#include "nn/network.h"
#include "recipe/network.h"

namespace lockstep {

/// Returns a network's parameters and then its buffers, like PyTorch's `state_dict`.
NamedTensors state_of(const Network& network);

/// Fills the network from safetensors, as `SafetensorsSet` finds them, and returns the keys that it
/// loaded. Every missing, unexpected or misshapen key outside `skip` is listed in one `InputError`,
/// before anything changes. A key that `architecture` ignores is not unexpected, and one that it
/// omits is not missing.
std::vector<std::string> load_weights(const Network& network, const Architecture& architecture,
                                      const fs::path& file, const std::string& prefix = "",
                                      const std::vector<std::string>& skip = {});

}  // namespace lockstep
