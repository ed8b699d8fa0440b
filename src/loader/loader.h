#pragma once

#include <cstdint>
#include <vector>

#include "core/ordered_prefetcher.h"
#include "loader/dataset.h"

namespace lockstep {

struct DataLoaderOptions {
  int64_t seed = 0;
  int64_t batch = 1;  ///< The global batch size.
  int64_t micro_batch = 1;
  int64_t first_micro_batch = 0;  ///< This rank loads [first, end) of each step's micro-batches.
  int64_t end_micro_batch = 1;
  int64_t first_step = 0;
  int64_t threads = 1;  ///< With no worker threads, `next` does the work itself.
  bool pin = false;     ///< Whether to pin memory, for asynchronous copies to a GPU.
};

/// Prefetches the coming steps' micro-batches on worker threads. It looks a bounded way ahead, and
/// knows nothing of epochs, so it never pauses at one's end. `data` must outlive it.
class DataLoader {
 public:
  DataLoader(const Dataset& data, const DataLoaderOptions& plan);

  /// Returns this rank's micro-batches of the next step. A worker's error is rethrown at the step
  /// that it belongs to. Only one thread may call it at a time.
  std::vector<MicroBatch> next() { return prefetcher_.next(per_step_); }

 private:
  int64_t per_step_;
  OrderedPrefetcher<MicroBatch> prefetcher_;
};

}  // namespace lockstep
