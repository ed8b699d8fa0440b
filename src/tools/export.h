#pragma once

#include <optional>
#include <string>

#include "core/files.h"

namespace lockstep {

/// Writes one network's weights as safetensors under PyTorch's key names. `network` may be empty
/// if the run has just one. The metadata is that of `export_metadata`. With no `wanted_ema`, the
/// weights are those that the run validated. It replaces no file but an export. For a model of
/// transformers, diffusers or peft, `out` may be a folder, which that library then loads.
void export_network(const fs::path& run, const std::string& network, std::optional<bool> wanted_ema,
                    const fs::path& out);

/// Writes the state of a phase's optimiser. `phase` may be empty if just one trains.
void export_optimizer(const fs::path& run, const std::string& phase, const fs::path& out);

}  // namespace lockstep
