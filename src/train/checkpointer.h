#pragma once

#include <optional>
#include <set>
#include <string>

#include "engine/engine.h"
#include "run/saver.h"
#include "train/reporter.h"

namespace lockstep {

/// Saves the engine's state on behalf of all ranks, and saves again when a write fails. Its
/// arguments must outlive it. The engine must be flushed before every collective call.
class Checkpointer {
 public:
  /// `folder` is null except on rank 0. `saved` says whether it has the present step.
  Checkpointer(const CheckpointOptions& options, const std::string& recipe, Engine& engine,
               Communicator& comm, Reporter& reporter, const RunFolder* folder, bool saved);

  /// The newest step that is saved, or being saved.
  std::optional<int64_t> saved_step() const { return started_.step; }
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
  std::set<int64_t> milestones_;
  Save started_;
  Save durable_;
  std::string failure_;
  std::optional<Saver> saver_;
};

}  // namespace lockstep
