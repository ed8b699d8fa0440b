#pragma once

#include <optional>
#include <string>

#include "engine/engine.h"
#include "run/rescue_folder.h"
#include "train/checkpointer.h"

namespace lockstep {

/// Has the ranks that survive a failure save their last finished step. The loop tells it how far
/// that step has been dealt with. Its arguments must outlive it.
class Rescue {
 public:
  /// Collective. `folder` is null except on rank 0. It does nothing in a job of one rank, and with
  /// a sharded optimiser, whose state no survivor holds.
  Rescue(const Recipe& recipe, Engine& engine, Communicator& comm, const RunFolder* folder);
  /// Removes the job's folder for rescues, once none will be needed.
  void close() noexcept;

  /// A step is done. If it `owes_report`, it has yet to be logged or validated.
  void step_done(bool owes_report) { owes_report_ = owes_report; }
  /// The engine has just been flushed, with this result.
  void flushed(const StepResult& result);
  /// All ranks have come to the next step, so rank 0 has written all that the last one owed.
  void reported();
  /// While the state is being checked, or has failed a check, it is not saved.
  void doubt(bool doubted) { doubted_ = doubted; }

  /// Saves if the job has failed on another rank, and this one holds a whole step that no other is
  /// saving. It is not collective, takes at most about `seconds`, and does not throw.
  void attempt(Checkpointer& checkpointer, double seconds) noexcept;

 private:
  std::optional<Progress> progress_to_save(double seconds);
  void save(Checkpointer& checkpointer, double seconds);

  Engine& engine_;
  Communicator& comm_;
  const RunFolder* run_;
  std::optional<RescueFolder> folder_;
  bool doubted_ = false;
  bool owes_report_ = false;
  bool has_unreported_skips_ = false;
  std::optional<Progress> before_report_;
};

}  // namespace lockstep
