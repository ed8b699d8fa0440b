#pragma once

#include <functional>
#include <string>

#include "run/folder.h"

namespace lockstep {

/// Where the survivors of a failure write a checkpoint without the run's lock, whose holder may be
/// the one that died. Each job has a folder of its own, and the next job removes it before it looks
/// for checkpoints. So a survivor that comes too late has nowhere to write.
class RescueFolder {
 public:
  /// Makes a job's folder, with the files that every checkpoint has beside its tensors.
  static fs::path make(const RunFolder& run, const std::string& recipe);
  /// Removes those of all jobs. The caller must hold the run's lock.
  static void remove_all(const fs::path& run);

  /// `folder` is what `make` returned on rank 0.
  explicit RescueFolder(fs::path folder) : folder_(std::move(folder)) {}

  bool has_checkpoint(int64_t step) const;
  /// Has `write_tensors` fill a folder, and makes that the checkpoint of its step, durably. Returns
  /// false if another survivor has taken on that step.
  bool save(const Progress& progress, const std::function<void(Checkpoint&)>& write_tensors) const;
  /// Returns once no survivor is saving, or after `seconds`.
  void await_others(double seconds) const;

 private:
  fs::path run() const { return folder_.parent_path().parent_path(); }

  fs::path folder_;
};

}  // namespace lockstep
