#pragma once

#include <sched.h>

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

/// Returns the cores of a PCI device's NUMA node, or none if Linux does not say.
cpu_set_t cores_near(const std::string& pci_address,
                     const std::filesystem::path& devices = "/sys/bus/pci/devices");

/// Where one rank may run, and where its GPU is.
struct RankCores {
  cpu_set_t allowed{};
  cpu_set_t near_gpu{};
};

/// Returns the cores for rank `index` of one host: its allowed ones that are near its GPU. If that
/// would leave it under half of its present share of the cores, it keeps them all instead, since a
/// starved loader costs more than distant memory does.
cpu_set_t choose_cores(const std::vector<RankCores>& ranks, size_t index);

}  // namespace lockstep
