#pragma once

#include <optional>
#include <set>
#include <string>

#include "engine/engine.h"
#include "run/goodput.h"
#include "run/saver.h"
#include "train/reporter.h"

namespace lockstep {

/// Saves the engine's state on behalf of all ranks, and saves again when a write fails. Its
/// arguments must outlive it. The engine must be flushed before every collective call.
class Checkpointer {
 public:
  /// `folder` is null except on rank 0. `saved` says whether it has the present step.
  Checkpointer(const Recipe& recipe, Engine& engine, Communicator& comm, Reporter& reporter,
               const RunFolder* folder, bool saved);

  /// The newest step that is saved, or being saved.
  std::optional<int64_t> saved_step() const { return started_.step; }
  /// The step at which this job began.
  int64_t first_step() const { return first_step_; }
  /// The newest step that this job began to save as the best or as a milestone.
  std::optional<int64_t> last_kept_for_good() const { return last_kept_for_good_; }
  /// Whether the step is to be saved and kept for good: by `keep_every`, or before a cooldown.
  bool is_milestone(int64_t step) const;
  /// Whether `checkpoint.interval` has passed, by rank 0's clock. It is false on other ranks.
  bool is_overdue() const;
  /// The saver to pass to `Engine::advance`; null except on rank 0.
  Saver* saver() { return saver_ ? &*saver_ : nullptr; }

  /// Collective. Starts to save the present step in the background, unless that has been done.
  void start();
  /// Returns whether a save has failed on this rank, in which case all ranks must call `finish`.
  bool has_failed();
  /// Collective. Returns once the last save is durable. If it fails, saves the present step
  /// instead, and throws if that fails several times.
  void finish();
  /// Collective. Waits for the last save, and returns why it failed, or "".
  std::string wait();
  /// Waits for this rank's part in the last save, whatever comes of it. It is not collective.
  void wait_alone() { collect(true); }
  /// Records the progress in the present step's checkpoint, which must be durable.
  void amend();

 private:
  struct Save {
    std::optional<int64_t> step;
    std::optional<Progress::Best> best;
  };

  void launch();
  void collect(bool wait);

  const CheckpointOptions& options_;
  Engine& engine_;
  Progress& progress_;
  Communicator& comm_;
  Reporter& reporter_;
  const RunFolder* folder_;
  std::set<int64_t> cooldowns_;
  std::set<int64_t> milestones_;
  int64_t first_step_;
  std::optional<int64_t> last_kept_for_good_;
  Stopwatch since_start_;
  Stopwatch since_save_;
  Goodput history_;  // That of the earlier jobs.
  Save started_;
  Save durable_;
  std::string failure_;
  std::optional<Saver> saver_;
};

}  // namespace lockstep
