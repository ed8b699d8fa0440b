#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "loader/dataset.h"

namespace lockstep {

struct LoaderPlan {
  int64_t seed = 0;
  int64_t batch = 1;  ///< Global.
  int64_t micro_batch = 1;
  int64_t first_micro_batch = 0;  ///< This rank's, in each step, are [first, end).
  int64_t end_micro_batch = 1;
  int64_t first_step = 0;
  int64_t threads = 1;  ///< With none, `next` does the work itself.
  bool pin = false;     ///< Page-locked tensors, for asynchronous copies to a GPU.
};

/// Prepares the coming steps' micro-batches on worker threads. It looks a bounded way ahead, and
/// knows nothing of epochs, so it never pauses at one's end. `data` must outlive it.
class Loader {
 public:
  Loader(const DataSet& data, const LoaderPlan& plan);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  /// This rank's micro-batches of the next step. A worker's error is rethrown at the step that it
  /// belongs to. One thread at a time.
  std::vector<MicroBatch> next();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
