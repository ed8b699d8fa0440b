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
class Saver {
 public:
  struct Saved {
    int64_t step = 0;
    uint64_t bytes = 0;
    double write_seconds = 0;
    double stall_seconds = 0;  ///< Spent by the training thread in `start` and `protect`.
  };

  Saver(const RunFolder& folder, std::string recipe)
      : folder_(folder), recipe_(std::move(recipe)) {}

  /// The last save must have been collected. `files` must not change until `protect` has returned.
  void start(const std::map<std::string, NamedTensors>& files, const Progress& progress,
             const Retention& retention);
  /// Call before changing any tensor that `start` was given.
  void protect();
  /// The save that has become durable since the last call, if any; rethrows its failure.
  std::optional<Saved> collect(bool wait);

 private:
  Saved write(const std::map<std::string, NamedTensors>& files, Checkpoint checkpoint,
              const Retention& retention);
  at::Tensor take(const std::string& file, const std::string& name);

  const RunFolder& folder_;
  std::string recipe_;
  double stall_seconds_ = 0;
  std::mutex mutex_;
  std::map<std::pair<std::string, std::string>, at::Tensor> unwritten_;
  std::map<std::pair<std::string, std::string>, size_t> downloaded_;  // Positions in `download_`.
  std::optional<Download> download_;
  bool copied_ = true;
  std::future<Saved> writing_;  // Last, so that it ends before what it uses.
};

}  // namespace lockstep
