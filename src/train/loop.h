#pragma once

#include <optional>
#include <string>

#include "engine/engine.h"
#include "engine/shared_fault.h"
#include "run/goodput.h"
#include "run/stop.h"
#include "train/checkpointer.h"
#include "train/profile.h"
#include "train/reporter.h"
#include "train/rescue.h"
#include "train/stragglers.h"

namespace lockstep {

struct LoopOptions {
  fs::path run;
  const RunFolder* folder = nullptr;  ///< Only rank 0 holds the run folder.
  bool saved = false;  ///< Whether the run folder has a checkpoint of the present step.
  int64_t loader_threads = 1;
  std::optional<ProfiledSteps> profiled;
  double began = 0;  ///< The Unix time at which the job began.
};

/// What is due after the next step, by rank 0's clock.
struct Chores {
  bool flush = false;
  bool save = false;
  bool compare_ranks = false;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Chores, flush, save, compare_ranks)
};

/// Steps the engine, and decides when to validate, save and stop. Every decision is a function of
/// what all ranks know, or is agreed before a step.
class TrainingLoop {
 public:
  /// Everything that is passed by reference must outlive the loop.
  TrainingLoop(const Recipe& recipe, const Dataset& data, Communicator& comm, Engine& engine,
               Reporter& reporter, LoopOptions options);

  /// Collective. A failure that leaves the last step whole is thrown only once that step is saved.
  /// That includes the loss of another rank.
  ExitCode run(std::optional<int64_t> stop_at);

 private:
  /// Does what the step that the job began from still lacks.
  void catch_up();
  /// Returns why the loop stopped before the run was finished, or "".
  std::string run_steps(std::optional<int64_t> stop_at);
  /// Makes the next step, unless the ranks agree to stop; then it returns why.
  std::string advance(DataLoader& loader);
  /// Validates and saves, as far as those are due.
  void after_step();
  void judge_audit();
  void check_replicas(bool first_step);
  bool line_due(int64_t step) const;
  bool flush_due(int64_t step) const;
  void flush();
  bool validation_due(int64_t step) const;
  /// Validates, and returns whether the step is the best so far.
  bool run_validation();
  void check_followed_metrics() const;
  /// Returns "min" or "max": the stated mode, or else the one that suits the metric.
  std::string mode_of(const std::string& metric, const std::optional<std::string>& stated) const;
  void follow_plateaus();
  void follow_early_stop();
  bool follow_best();
  [[noreturn]] void end_as_diverged(const Skip& last);
  std::string agree_to_stop(const std::vector<MicroBatch>& batches);
  void count_bad_blocks(const std::vector<std::string>& blocks);
  /// Tells the launcher and the watchdog how long this rank may need to save, should the job fail.
  void allow_for(double expected_seconds);
  void save_last_step();
  ExitCode finish(const std::string& reason);
  void report_early_stop();

  const Recipe& recipe_;
  const Dataset& data_;
  Communicator& comm_;
  Engine& engine_;
  Reporter& reporter_;
  LoopOptions options_;
  Progress& progress_;
  StopWatcher watcher_;
  GoodputLog goodput_;
  Checkpointer checkpointer_;
  Rescue rescue_;
  StragglerWatch stragglers_;
  std::optional<Profile> profile_;
  StepTimes times_;                     // The times of the steps since the last flush.
  std::optional<double> step_seconds_;  // The last step's duration.
  std::optional<Stopwatch> since_flush_;
  Chores chores_;
  RankFault fault_;  // This rank's failure, kept until the other ranks are told.
};

}  // namespace lockstep
