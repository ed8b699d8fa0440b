#include "engine/delivered.h"

#include <algorithm>

#include "engine/shared_fault.h"
#include "engine/weights.h"

namespace lockstep {

Checkpoint find_same_checkpoint(const fs::path& reference, Communicator& comm) {
  std::string folder;
  const RankFault fault = capture_fault(comm, [&] {
    if (comm.rank() == 0) folder = fs::absolute(find_checkpoint(reference).folder);
  });
  throw_if_any_failed(comm, fault);
  return open_checkpoint(comm.broadcast(folder), Verify::kManifest);
}

bool takes_average(const Recipe& recipe, const Checkpoint& checkpoint, const std::string& network,
                   WeightsChoice choice) {
  return checkpoint.has(ema_file_name(network)) && !choice.raw &&
         (choice.ema || recipe.networks.at(network).ema.delivered);
}

Networks load_delivered_networks(const Recipe& recipe, const std::vector<NetworkCall>& calls,
                                 const std::optional<Checkpoint>& checkpoint, WeightsChoice choice,
                                 at::Device device) {
  if (choice.ema && choice.raw) fail_input("--ema and --raw exclude each other");
  if (!checkpoint && (choice.ema || choice.raw))
    fail_input("--ema and --raw choose among a run's weights, but this is a recipe");
  std::map<std::string, bool> asks_for_average;
  for (const NetworkCall& call : calls) asks_for_average[call.network] |= call.ema;
  const auto has_average = [&](const auto& entry) {
    return checkpoint && checkpoint->has(ema_file_name(entry.first));
  };
  // With --ema, one averaged network is enough: the others may well be frozen.
  const bool missing_ema = choice.ema && std::ranges::none_of(asks_for_average, has_average);
  Networks networks;
  for (const auto& entry : asks_for_average) {
    const std::string& name = entry.first;
    const NetworkSpec& spec = recipe.networks.at(name);
    const bool average = checkpoint && takes_average(recipe, *checkpoint, name, choice);
    const bool both = has_average(entry) && !choice.raw && !average && entry.second;
    ManagedNetwork& network = networks.try_emplace(name, recipe, name, device, both).first->second;
    if (checkpoint && checkpoint->has(network_file_name(name))) {
      load_weights(network.network(), *spec.architecture,
                   checkpoint->weights_file(name, average || missing_ema));
      if (both)
        load_weights(*network.averaged(), *spec.architecture, checkpoint->weights_file(name, true));
    } else if (spec.weights) {
      network.load_first_weights();
    } else if (!spec.architecture->has_own_weights()) {
      fail_input(
          "the network '{0}' has no weights; name a run instead of a recipe, or add --set "
          "networks.{0}.weights=FILE",
          name);
    }
  }
  return networks;
}

}  // namespace lockstep
