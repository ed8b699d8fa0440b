#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "run/clock.h"
#include "train/reporter.h"

namespace lockstep {

/// One rank's time over some steps.
struct RankPace {
  std::string host;
  double seconds = 0;
  double loading = 0;  ///< The time for which it waited for its samples.
  double computing = 0;
  int64_t micro_batches = 1;  ///< Its share of a step.
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RankPace, host, seconds, loading, computing, micro_batches)
};

struct Straggler {
  int rank = 0;
  std::string cause;    ///< "loading", "computing" or "network".
  double slowdown = 1;  ///< Its time over that of the others.
};

/// Finds the rank whose micro-batches take so much longer than the others' median that it costs the
/// job a fifth of its time.
std::optional<Straggler> find_slow_rank(std::span<const RankPace> ranks);

/// Finds the host both of whose links take three times as long as the fastest. Link i joins hosts i
/// and i + 1 of a ring. The result's `rank` is the host's number.
std::optional<Straggler> find_slow_host(std::span<const double> link_seconds);

/// Names the ranks that hold the others up. Its arguments must outlive it.
class StragglerWatch {
 public:
  StragglerWatch(Communicator& comm, Reporter& reporter, int64_t micro_batches);

  /// `device_seconds` is the time that an accelerator spent on those steps' passes.
  void add(const StepTimes& times, double device_seconds);
  /// Whether it is time for `review`, by this rank's clock.
  bool is_due() const;
  /// Collective. Compares the ranks' times since the last review, and reports a rank that was slow
  /// in that one too. Where all ranks wait, it times the links between the hosts.
  void review(int64_t step);

 private:
  void look_at_network(int64_t step, std::span<const RankPace> ranks, double waiting);
  void name(int64_t step, const Straggler& straggler, const std::string& host);

  Communicator& comm_;
  Reporter& reporter_;
  RankPace pace_;
  bool is_warm_ = false;
  Stopwatch since_review_;
  double period_ = 2;
  std::optional<Straggler> suspect_;
  int64_t times_suspected_ = 0;
  int64_t reviews_spent_waiting_ = 0;
};

}  // namespace lockstep
