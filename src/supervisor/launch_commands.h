#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/hosts.h"
#include "supervisor/options.h"
#include "supervisor/system.h"

namespace lockstep::supervisor {

/// Knows how mpirun or srun starts this program on the hosts of a hostfile or a Slurm job.
class LaunchCommands {
 public:
  /// Throws an `InputError` if the launcher is not found.
  explicit LaunchCommands(const Options& options);

  /// Returns the number of ranks, unless that is left to the launcher.
  std::optional<int64_t> ranks() const { return ranks_; }
  /// Returns none if only the launcher knows the hosts.
  const std::vector<Host>& hosts() const { return hosts_; }
  bool is_on_this_host() const { return is_on_this_host_; }

  /// Returns the command that runs `lockstep-run ARGUMENTS` once for each rank. With `overlaps`, it
  /// does not wait for an earlier step of the Slurm job, which a silent node keeps from ending.
  Command command(const Placement& placement, const Words& arguments, bool overlaps);
  /// Returns the command that runs `lockstep-run ARGUMENTS` once, on that host.
  Command probe(const Host& host, const Words& arguments);

 private:
  std::string hostfile_of(const std::vector<Host>& hosts);

  const Options& options_;
  std::string self_ = own_program();
  Words launcher_;  // The launcher, and the options that all its commands have.
  std::optional<int64_t> ranks_;
  std::vector<Host> hosts_;
  bool is_on_this_host_ = false;
  std::map<std::string, Descriptor> hostfiles_;  // They have no names, and are found by their text.
};

}  // namespace lockstep::supervisor
