#pragma once

#include <optional>
#include <vector>

#include "engine/networks.h"
#include "run/checkpoints.h"

namespace lockstep {

/// What --ema and --raw ask for. With neither, a run gives the weights that it validated.
struct WeightsChoice {
  bool ema = false;
  bool raw = false;
};

/// Whether plain calls of the checkpoint's network take its averaged weights.
bool takes_average(const Recipe& recipe, const Checkpoint& checkpoint, const std::string& network,
                   WeightsChoice choice);

/// Builds only the networks of `calls`, with the checkpoint's weights, or without one with those
/// that the recipe names. The recipe must outlive them. It is not collective.
Networks load_delivered_networks(const Recipe& recipe, const std::vector<NetworkCall>& calls,
                                 const std::optional<Checkpoint>& checkpoint, WeightsChoice choice,
                                 at::Device device);

}  // namespace lockstep
