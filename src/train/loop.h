#pragma once

#include <optional>
#include <string>

#include "engine/engine.h"
#include "engine/machine.h"
#include "run/stop.h"
#include "train/checkpointer.h"
#include "train/profile.h"
#include "train/reporter.h"

namespace lockstep {

/// What a loop works with; all of it must outlive the loop.
struct Training {
  const Recipe& recipe;
  const DataSet& data;
  Communicator& comm;
  const Machine& machine;
  Engine& engine;
  Reporter& reporter;
  const RunFolder* folder;  ///< Null except on rank 0.
  fs::path run;
  std::optional<ProfiledSteps> profiled;
};

/// Steps the engine, and decides when to validate, save and stop. Every decision is a function of
/// what all ranks know, or is agreed before a step.
class TrainingLoop {
 public:
  /// `saved` says whether the run folder has a checkpoint of the present step.
  TrainingLoop(Training training, bool saved);

  /// Collective. A failure that leaves the last step whole is thrown only once that step is saved.
  ExitCode run(std::optional<int64_t> stop_at);

 private:
  /// Returns why it stopped early, or "".
  std::string run_steps(std::optional<int64_t> stop_at);
  /// Makes the next step, unless the ranks agree to stop; then it returns why.
  std::string advance(Loader& loader);
  /// Validates and saves, as far as those are due.
  void after_step();
  bool flush_due(int64_t step) const;
  void flush();
  bool validation_due(int64_t step) const;
  /// Whether the step is the best so far.
  bool run_validation();
  void check_followed_metrics() const;
  void follow_plateaus();
  bool follow_best();
  [[noreturn]] void end_as_diverged(const Skip& last);
  std::string agree_to_stop();
  void save_last_step();
  ExitCode finish(const std::string& reason);

  Training with_;
  Progress& progress_;
  StopWatcher watcher_;
  Checkpointer checkpointer_;
  std::optional<Profile> profile_;
  StepTimes times_;                     // Of the unsettled steps.
  std::optional<double> step_seconds_;  // Of the last step.
  std::optional<Stopwatch> since_flush_;
  bool overdue_ = false;
  std::string fault_;  // This rank's, from `attempt`, until the others are told.
};

}  // namespace lockstep
