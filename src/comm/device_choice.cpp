#include "comm/device_choice.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "core/error.h"
#include "core/text.h"

namespace lockstep {

std::string GpuSight::encode() const {
  std::string bytes = host + '\0' + std::to_string(local_rank) + '\0' + why_none + '\0';
  for (const std::string& id : ids) bytes += id + '\0';
  return bytes;
}

GpuSight GpuSight::decode(const std::string& bytes) {
  std::istringstream stream(bytes);
  std::vector<std::string> fields;
  for (std::string field; std::getline(stream, field, '\0');) fields.push_back(field);
  return {fields.at(0), std::stoi(fields.at(1)), {fields.begin() + 3, fields.end()}, fields.at(2)};
}

std::vector<int> choose_gpus(const std::string& choice, const std::vector<GpuSight>& ranks) {
  const std::vector<std::string> choices = {"auto", "cpu", "cuda"};
  if (std::ranges::count(choices, choice) == 0) {
    fail_input("unknown device '{}'; {}", choice, suggest(choice, choices));
  }
  const auto blind = [](const GpuSight& sight) { return sight.ids.empty(); };
  const bool none = std::ranges::all_of(ranks, blind);
  if (choice == "cpu" || (choice == "auto" && none)) return {};
  if (const auto first = std::ranges::find_if(ranks, blind); first != ranks.end()) {
    fail_input("{}, but rank {} on {} has no GPU: {}. To use the CPU, set run.device=cpu",
               none ? "the device is \"cuda\"" : "other ranks have GPUs", first - ranks.begin(),
               first->host, first->why_none);
  }

  std::vector<int> indices;
  std::map<std::string, size_t> users;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const GpuSight& sight = ranks[rank];
    // The remainder serves launchers that show each rank only its own GPUs.
    const int index = sight.local_rank % static_cast<int>(sight.ids.size());
    if (const auto [user, first] = users.emplace(sight.ids[index], rank); !first) {
      fail_input(
          "ranks {} and {} on {} would share the GPU {}, but each needs its own; that host has {} "
          "ranks, and shows them {}. Start one rank a GPU",
          user->second, rank, sight.host, sight.ids[index],
          std::ranges::count(ranks, sight.host, &GpuSight::host), sight.ids.size());
    }
    indices.push_back(index);
  }
  return indices;
}

}  // namespace lockstep
