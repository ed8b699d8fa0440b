#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "infer/windows.h"
#include "run/clock.h"

namespace lockstep {

/// Makes the results that the output folder lacks. Its arguments must outlive it.
class InferJob {
 public:
  /// `hash` is from `hash_of_job`. `comm` is null in a process that has no other ranks.
  InferJob(const Recipe& recipe, const TaskSpec& task, TaskRunner& runner, Work& work,
           const Journal& journal, uint64_t hash, Communicator* comm);

  /// Collective. Goes on after an item that fails, and throws at the end if any has.
  void run(bool overwrite);

 private:
  int rank() const { return comm_ != nullptr ? comm_->rank() : 0; }
  int ranks() const { return comm_ != nullptr ? comm_->size() : 1; }
  /// Collective. Joins the ranks' lists in rank order.
  std::vector<int64_t> gathered(const std::vector<int64_t>& mine) const;
  /// Collective. Lists the items that have no sound results.
  std::vector<int64_t> find_missing(bool overwrite);
  std::vector<int64_t> own_share(const std::vector<int64_t>& missing) const;
  /// Returns the exit code that the item earns, having reported any failure.
  ExitCode attempt(const WorkItem& item, const std::function<void(double)>& report);
  void make_results(const WorkItem& item, const std::function<void(double)>& report);
  void show_progress(double share, int64_t missing);
  void set_aside_stale_results(const std::vector<int64_t>& failed);
  void report_success(int64_t made) const;

  const Recipe& recipe_;
  const TaskSpec& task_;
  TaskRunner& runner_;
  Work& work_;
  const Journal& journal_;
  uint64_t hash_;
  Communicator* comm_;
  std::optional<WindowedTask> windows_;
  Stopwatch since_start_;
  Stopwatch since_shown_;
};

}  // namespace lockstep
