#include "device/affinity.h"

#include <algorithm>
#include <fstream>

namespace lockstep {
namespace {

cpu_set_t allowed_near_gpu(const RankCores& rank) {
  cpu_set_t both{};
  CPU_AND(&both, &rank.allowed, &rank.near_gpu);
  return both;
}

// Returns how many cores one rank gets, if each keeps to the set that `cores_of` gives for it.
template <class CoresOf>
double share_of_cores(const std::vector<RankCores>& ranks, size_t index, CoresOf cores_of) {
  const cpu_set_t mine = cores_of(ranks[index]);
  const auto sharers = std::ranges::count_if(ranks, [&](const RankCores& rank) {
    const cpu_set_t theirs = cores_of(rank);
    return CPU_EQUAL(&mine, &theirs);
  });
  return CPU_COUNT(&mine) / static_cast<double>(sharers);
}

}  // namespace

cpu_set_t cores_near(const std::string& pci_address, const std::filesystem::path& devices) {
  cpu_set_t cores{};
  std::ifstream list(devices / pci_address / "local_cpulist");  // Such as "0-15,32-47".
  for (unsigned first = 0; list >> first; list.ignore()) {
    unsigned last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (unsigned core = first; core <= last && core < CPU_SETSIZE; ++core) CPU_SET(core, &cores);
  }
  return cores;
}

cpu_set_t choose_cores(const std::vector<RankCores>& ranks, size_t index) {
  const double now = share_of_cores(ranks, index, [](const RankCores& it) { return it.allowed; });
  const double bound = share_of_cores(ranks, index, allowed_near_gpu);
  return 2 * bound >= now ? allowed_near_gpu(ranks[index]) : ranks[index].allowed;
}

}  // namespace lockstep
