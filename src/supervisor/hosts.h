#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::supervisor {

struct Host {
  enum class State : uint8_t {
    kUsable,
    kLost,    ///< It did not answer, and is asked again at later restarts.
    kFaulty,  ///< It answers, but is left out for good.
  };

  std::string name;  ///< As the hostfile or Slurm has it, which may be an address or an alias.
  int64_t slots = 1;
  std::string lines;     ///< Its lines of the hostfile.
  std::string own_name;  ///< What it calls itself, once it has been asked.
  State state = State::kUsable;
  double lost_at = 0;            ///< When it last failed to answer.
  std::vector<double> failures;  ///< The times at which it was suspected.
};

/// Reads Open MPI's hostfile. A line with no `slots` counts as one slot.
std::vector<Host> parse_hostfile(const std::string& text);

/// Expands Slurm's "2(x3),1" to one count a node. Returns none for any other text.
std::vector<int64_t> parse_tasks_per_node(const std::string& text);

/// Where the ranks of one attempt run.
struct Placement {
  std::optional<int64_t> ranks;  ///< With none, the launcher starts one for each slot.
  std::vector<Host> hosts;       ///< With none, the launcher takes those that the user gave it.
};

/// Keeps the books on a job's hosts, and places the ranks on those that are usable. It may be
/// empty, if only the launcher knows the hosts.
class HostPool {
 public:
  /// A host is faulty once it has been suspected this often within `kFailureWindowSeconds`.
  static constexpr int64_t kMostFailures = 3;
  static constexpr double kFailureWindowSeconds = 3600;

  HostPool(std::vector<Host> hosts, std::optional<int64_t> ranks, int64_t spares);

  std::vector<Host>& hosts() { return hosts_; }
  /// Finds a host by the name that its ranks or the launcher give, or returns null.
  Host* find(const std::string& name);
  /// Takes note of how many ranks the launcher has started, if that was left to it.
  void learn_ranks(int64_t ranks);

  /// Has 0 ranks if no host is left.
  Placement place() const;

  /// Notes a failure at the time `now`, and returns whether the host fails again and again.
  static bool suspect(Host& host, double now);

 private:
  std::vector<Host> hosts_;
  std::optional<int64_t> ranks_;
  size_t working_;  // The number of hosts, less the spares.
};

}  // namespace lockstep::supervisor
