#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "core/tensor/value.h"

namespace lockstep {

/// A bucket holds the gradients of leaves of one type side by side, for one all-reduce.
struct Bucket {
  std::vector<int> leaves;
  std::vector<at::Tensor> levels;  ///< The flat memory, one tensor for each level of the stack.
  std::vector<int64_t> owned;      ///< The length of each rank's shard, for a reduce-scatter.
};

/// The memory of a reducer: for every leaf, a stack of partial sums in the leaf's shape.
class BucketMemory {
 public:
  /// Allocates the memory, uninitialised. `owners` is empty, or has a rank for each leaf.
  BucketMemory(const NamedTensors& leaves, int levels, int64_t bucket_bytes,
               std::vector<int> owners, int ranks);

  /// Forgets the arrangement and the contents, so that the same memory can be arranged anew.
  void clear();
  /// Places these leaves after those placed so far. Returns their buckets, in the order in which
  /// they fill if gradients come in the order given.
  std::vector<Bucket> place(const std::vector<int>& leaves);

  const at::Tensor& view(int leaf, int level) const { return views_[leaf * levels_ + level]; }

 private:
  struct Pool {
    at::Tensor memory;  // [levels, elements]
    int64_t used = 0;
  };
  Pool& pool_of(int leaf);
  Bucket lay_out(std::vector<int> leaves);

  std::vector<at::Tensor> leaves_;
  int levels_;
  int64_t bucket_bytes_;
  std::vector<int> owners_;
  int ranks_;
  Pool floats_;
  Pool doubles_;
  std::vector<at::Tensor> views_;
};

}  // namespace lockstep
