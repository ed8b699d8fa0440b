#include "comm/take_gpu.h"

#include <algorithm>
#include <cstdlib>

#include "comm/device_choice.h"
#include "core/host.h"
#include "core/log.h"
#include "device/affinity.h"
#include "device/gpus.h"

namespace lockstep {
namespace {

// Collective. Threads that start later, such as the loader's, inherit the cores, and the memory
// that they touch first lies on the same NUMA node.
void bind_to_cores_near(Communicator& comm, const Gpu& gpu) {
  const RankCores mine{allowed_cores(), cores_near(gpu.pci_address)};
  const std::vector<std::string> all =
      comm.all_gather(std::string(reinterpret_cast<const char*>(&mine), sizeof mine) + comm.host());
  std::vector<RankCores> neighbours = {mine};
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (rank == comm.rank() || all[rank].substr(sizeof mine) != comm.host()) continue;
    all[rank].copy(reinterpret_cast<char*>(&neighbours.emplace_back()), sizeof mine);
  }
  const cpu_set_t cores = choose_cores(neighbours, 0);
  ::sched_setaffinity(0, sizeof cores, &cores);
}

void warn_of_hidden_gpus(const std::vector<GpuSight>& ranks) {
  for (const GpuSight& a : ranks) {
    const auto hidden_from_a = [&](const GpuSight& b) {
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

at::Device take_gpu(Communicator& comm, const std::string& choice) {
  const GpuSurvey survey = choice == "cpu" ? GpuSurvey() : survey_gpus();
  GpuSight mine{.host = comm.host(), .local_rank = comm.local_rank(), .why_none = survey.why_none};
  // NCCL takes ranks with different host ids for different hosts, so those may share a GPU.
  const char* host_id = std::getenv("NCCL_HOSTID");
  if (host_id != nullptr) mine.host = host_id;
  for (const Gpu& gpu : survey.gpus) {
    mine.ids.push_back(host_id != nullptr ? gpu.id + " of " + host_id : gpu.id);
  }
  std::vector<GpuSight> all;
  for (const auto& bytes : comm.all_gather(mine.encode())) all.push_back(GpuSight::decode(bytes));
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
