#pragma once

#include <map>
#include <string>

#include "recipe/recipe.h"
#include "run/checkpoints.h"

namespace lockstep {

using ExportMetadata = std::map<std::string, std::string>;

inline constexpr int kExportVersion = 1;

/// Returns what a reader needs to rebuild the network and prepare its inputs (see docs/python.md).
/// Tables are inline TOML with every default written out, and with no path of this machine.
ExportMetadata export_metadata(const Checkpoint& checkpoint, const Recipe& recipe,
                               const std::string& network, bool ema);

}  // namespace lockstep
