#pragma once

#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "core/tensor/value.h"
#include "device/transfer.h"
#include "run/folder.h"

namespace lockstep {

/// Writes one checkpoint at a time in the background, on the rank that holds the run folder.
///
/// The snapshot is copy-on-write. Weights and optimiser state stand still from one update to the
/// next, so the writer reads them where they are, and `protect` copies only what it has not reached
/// by the next update. A save then costs no memory or time unless the disk is slower than a step.
/// Tensors on a GPU are all copied to pinned memory, beside the next forward and backward pass.
///
/// After a failure the writer keeps the files that it has finished and attempts the others again, a
/// few times. It gives up at once only on a file of CPU tensors that was partly written when
/// `protect` came, since the values in that part are gone.
class Saver {
 public:
  struct Saved {
    int64_t step = 0;
    uint64_t bytes = 0;
    double write_seconds = 0;
    double stall_seconds = 0;  ///< The training thread's time in `start` and `protect`.
  };

  Saver(const RunFolder& folder, std::string recipe)
      : folder_(folder), recipe_(std::move(recipe)) {}

  /// The last save must have been collected. `files` must not change until `protect` has returned.
  void start(const std::map<std::string, NamedTensors>& files, const Progress& progress,
             const Retention& retention);
  /// Call before changing any tensor that `start` was given.
  void protect();
  /// Returns the save that has become durable since the last call, if any, or rethrows its failure.
  std::optional<Saved> collect(bool wait);

 private:
  Saved write(const std::map<std::string, NamedTensors>& files, Checkpoint checkpoint,
              const Retention& retention);
  void write_remaining(const std::map<std::string, NamedTensors>& files, Checkpoint& checkpoint);
  bool rewind_file();
  at::Tensor take(const std::string& file, const std::string& name);

  const RunFolder& folder_;
  std::string recipe_;
  double stall_seconds_ = 0;
  std::mutex mutex_;
  std::map<std::pair<std::string, std::string>, at::Tensor> unwritten_;
  decltype(unwritten_) taken_;   // What the writer has taken for the file that it is writing.
  bool taken_is_stale_ = false;  // An update has changed some of `taken_`.
  std::map<std::pair<std::string, std::string>, size_t> downloaded_;  // Positions in `download_`.
  std::optional<Download> download_;
  bool copied_ = true;
  std::future<Saved> writing_;  // It is last, so that it ends before what it uses.
};

}  // namespace lockstep
