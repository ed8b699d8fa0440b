#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "engine/networks.h"
#include "run/checkpoints.h"

namespace lockstep {

/// What --ema and --raw ask for. With neither, a run gives the weights that it validated.
struct WeightsChoice {
  bool ema = false;
  bool raw = false;
};

/// Collective. Rank 0 resolves and verifies `reference` for all, since a run that is still training
/// may save meanwhile.
Checkpoint find_same_checkpoint(const fs::path& reference, Communicator& comm);

/// Whether plain calls of the checkpoint's network take its averaged weights.
bool takes_average(const Recipe& recipe, const Checkpoint& checkpoint, const std::string& network,
                   WeightsChoice choice);

/// Builds only the networks of `calls`, with the checkpoint's weights, or without one with those
/// that the recipe names. The recipe must outlive them. It is not collective.
Networks load_delivered_networks(const Recipe& recipe, const std::vector<NetworkCall>& calls,
                                 const std::optional<Checkpoint>& checkpoint, WeightsChoice choice,
                                 at::Device device);

}  // namespace lockstep
