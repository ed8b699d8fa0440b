#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "run/checkpoints.h"
#include "run/lock.h"
#include "run/metrics_file.h"

namespace lockstep {

struct Retention {
  int64_t newest = 3;
  int64_t every = 0;  ///< Steps that this divides are kept for good.
  std::optional<int64_t> best;
  std::set<int64_t> kept;  ///< The steps that earlier settings kept for good.
};

/// Picks the checkpoints that `retention` no longer keeps. `steps` must be ascending.
std::vector<int64_t> steps_to_remove(const std::vector<int64_t>& steps, const Retention& retention);

/// Lists the checkpoints that the `checkpoint.keep_every` of their own recipe keeps for good.
std::set<int64_t> milestones_of(const fs::path& run);

/// Names the copy of a network's model file, in a run folder and in each of its checkpoints.
std::string model_file_name(const std::string& network);

/// Names the record of the items that did worst in the validation of `step`.
fs::path worst_items_file(const fs::path& run, int64_t step);

/// Whether `folder` was made by `lockstep train`.
bool is_run_folder(const fs::path& folder);

/// A run's folder, held by the one rank that writes it. Making one changes nothing but the lock.
class RunFolder {
 public:
  /// Throws an `InputError` if the folder holds another program's files under a run's names.
  explicit RunFolder(const fs::path& path);

  const fs::path& path() const { return path_; }
  const MetricsFile& metrics() const { return metrics_; }
  void check_held() const { lock_.check_held(); }

  /// Has `begin` write a file, such as a network's model, to the folder, and every later checkpoint
  /// hold it, so that each stands on its own. After `begin`, only the checkpoints get it.
  void keep_file(const std::string& name, std::string bytes);
  const std::map<std::string, std::string>& kept_files() const { return kept_; }

  /// Readies the folder for going on after `step`: records the recipe, starts train.log, drops
  /// half-written files, and sets later metrics and later (damaged) checkpoints aside. If the step
  /// is `unreported`, its own figures go too, since the resume logs them.
  void begin(int64_t step, const std::string& recipe, bool unreported = false) const;

  /// Gives a checkpoint a name that starts with `reason`, which readers ignore, and returns it.
  fs::path set_aside(int64_t step, std::string_view reason) const;

  /// Makes an empty folder, which readers ignore, for one checkpoint's files.
  fs::path stage_checkpoint() const;
  /// Adds the recipe, the kept files and the manifest to the staged `checkpoint.folder`, renames it
  /// into place durably, and only then removes older checkpoints. It may be repeated after a
  /// failure.
  void publish_checkpoint(Checkpoint checkpoint, const std::string& recipe,
                          const Retention& retention) const;
  /// Replaces the manifest of the checkpoint of `progress.step`, whose tensors have not changed.
  void amend_checkpoint(const Progress& progress) const;

 private:
  void remove_checkpoint(int64_t step) const;

  fs::path path_;
  RunLock lock_;
  MetricsFile metrics_;
  std::map<std::string, std::string> kept_;  // The kept files' bytes, by name.
};

}  // namespace lockstep
