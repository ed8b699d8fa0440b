#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

namespace lockstep {

/// Writes gradients into their buckets. On the CPU it does so at once, while a gradient is still
/// cached. On a GPU it defers writes, so that one launch serves many.
class BucketWrites {
 public:
  /// Deferred writes keep at most about `most_bytes` of gradients alive.
  explicit BucketWrites(int64_t most_bytes) : most_bytes_(most_bytes) {}

  /// Adds `term` to `sum`, or copies it there. A write may depend only on those of a lower `round`
  /// and on those before the last `flush`.
  void write(const at::Tensor& sum, const at::Tensor& term, bool adds, int round);
  /// Queues all the writes so far on the current stream.
  void flush();

 private:
  struct Batch {
    std::vector<at::Tensor> sums;
    std::vector<at::Tensor> terms;
  };

  int64_t most_bytes_;
  int64_t bytes_ = 0;
  // The key is the round, whether the writes add, and their type.
  std::map<std::tuple<int, bool, at::ScalarType>, Batch> batches_;
};

}  // namespace lockstep
