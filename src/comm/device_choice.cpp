#include "comm/device_choice.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>

#include "core/error.h"
#include "core/host.h"
#include "core/log.h"
#include "core/text.h"
#include "device/affinity.h"
#include "device/gpus.h"

namespace lockstep {
namespace {

// Collective. Threads that start later, such as the loader's, inherit the cores, and the memory
// that they touch first lies on the same NUMA node.
void bind_to_cores_near(Communicator& comm, const Gpu& gpu) {
  const RankCores mine{allowed_cores(), cores_near(gpu.pci_address)};
  using CoreMasks = std::array<uint64_t, sizeof mine / sizeof(uint64_t)>;
  const auto all = comm.all_gather(std::pair(comm.host(), std::bit_cast<CoreMasks>(mine)));
  std::vector<RankCores> neighbours = {mine};
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (rank == comm.rank() || all[rank].first != comm.host()) continue;
    neighbours.push_back(std::bit_cast<RankCores>(all[rank].second));
  }
  const cpu_set_t cores = choose_cores(neighbours, 0);
  ::sched_setaffinity(0, sizeof cores, &cores);
}

void warn_of_hidden_gpus(const std::vector<VisibleGpus>& ranks) {
  for (const VisibleGpus& a : ranks) {
    const auto hidden_from_a = [&](const VisibleGpus& b) {
      return b.host == a.host && b.ids != a.ids;
    };
    if (std::ranges::none_of(ranks, hidden_from_a)) continue;
    log::warning(
        "the ranks on {} do not see each other's GPUs, so NCCL may fail or avoid NVLink; under "
        "Slurm use --gpus-per-node, not --gpus-per-task",
        a.host);
    return;
  }
}

}  // namespace

std::vector<int> choose_gpus(const std::string& choice, const std::vector<VisibleGpus>& ranks) {
  const std::vector<std::string> choices = {"auto", "cpu", "cuda"};
  if (std::ranges::count(choices, choice) == 0) {
    fail_input("unknown device '{}'; {}", choice, suggest(choice, choices));
  }
  const auto without_gpu = [](const VisibleGpus& visible) { return visible.ids.empty(); };
  const bool none = std::ranges::all_of(ranks, without_gpu);
  if (choice == "cpu" || (choice == "auto" && none)) return {};
  if (const auto first = std::ranges::find_if(ranks, without_gpu); first != ranks.end()) {
    fail_input("{}, but rank {} on {} has no GPU: {}. To use the CPU, set run.device=cpu",
               none ? "the device is \"cuda\"" : "other ranks have GPUs", first - ranks.begin(),
               first->host, first->why_none);
  }

  std::vector<int> indices;
  std::map<std::string, size_t> users;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const VisibleGpus& visible = ranks[rank];
    // The remainder serves launchers that show each rank only its own GPUs.
    const int index = visible.local_rank % static_cast<int>(visible.ids.size());
    if (const auto [user, first] = users.emplace(visible.ids[index], rank); !first) {
      fail_input(
          "ranks {} and {} on {} would share the GPU {}, but each needs its own; that host has {} "
          "ranks, and shows them {}. Start one rank a GPU",
          user->second, rank, visible.host, visible.ids[index],
          std::ranges::count(ranks, visible.host, &VisibleGpus::host), visible.ids.size());
    }
    indices.push_back(index);
  }
  return indices;
}

at::Device select_device(Communicator& comm, const std::string& choice) {
  const GpuSurvey survey = choice == "cpu" ? GpuSurvey() : survey_gpus();
  VisibleGpus mine{
      .host = comm.host(), .local_rank = comm.local_rank(), .why_none = survey.why_none};
  // NCCL takes ranks with different host ids for different hosts, so those may share a GPU.
  const char* host_id = std::getenv("NCCL_HOSTID");
  if (host_id != nullptr) mine.host = host_id;
  for (const Gpu& gpu : survey.gpus) {
    mine.ids.push_back(host_id != nullptr ? gpu.id + " of " + host_id : gpu.id);
  }
  const std::vector<VisibleGpus> all = comm.all_gather(mine);
  const std::vector<int> indices = choose_gpus(choice, all);
  if (indices.empty()) {
    // Whoever built for GPUs did not mean to train on the CPU unawares.
    if (choice == "auto" && built_for_gpus()) log::info("Using the CPU: {}", mine.why_none);
    return at::kCPU;
  }
  warn_of_hidden_gpus(all);
  const int index = indices[comm.rank()];
  bind_to_cores_near(comm, survey.gpus[index]);
  return use_gpu(index);
}

}  // namespace lockstep
