#include "comm/buckets.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <utility>

#include "comm/packed_broadcast.h"
#include "core/error.h"

namespace lockstep {
namespace {

// Every leaf is as well aligned as a tensor of its own, since a kernel's choice of algorithm, and
// so its bits, can depend on that. The padding is sent with the rest, and is never read.
int64_t padded_elements(const at::Tensor& leaf) {
  const int64_t unit = (leaf.is_cpu() ? 64 : 512) / leaf.element_size();
  return (leaf.numel() + unit - 1) / unit * unit;
}

int64_t padded_bytes(const at::Tensor& leaf) {
  return padded_elements(leaf) * leaf.element_size();
}

}  // namespace

BucketMemory::BucketMemory(const NamedTensors& leaves, int levels, int64_t bucket_bytes,
                           std::vector<int> owners, int ranks)
    : levels_(levels),
      bucket_bytes_(bucket_bytes),
      owners_(std::move(owners)),
      ranks_(ranks),
      views_(leaves.size() * levels) {
  if (!owners_.empty()) check_owners(owners_, leaves.size(), ranks);
  for (const auto& [name, leaf] : leaves) {
    if (leaf.scalar_type() != at::kFloat && leaf.scalar_type() != at::kDouble) {
      fail_input("'{}' is {}, but a trained weight must be float32 or float64", name,
                 Value(leaf).describe());
    }
    if (leaf.device() != leaves[0].tensor.device()) {
      fail("'{}' is on {}, but '{}' is on {}", name, leaf.device().str(), leaves[0].name,
           leaves[0].tensor.device().str());
    }
    leaves_.push_back(leaf);
    pool_of(static_cast<int>(leaves_.size()) - 1).used += padded_elements(leaf);
  }
  const auto options = at::device(leaves.empty() ? at::kCPU : leaves[0].tensor.device());
  floats_.memory = at::empty({levels, floats_.used}, options.dtype(at::kFloat));
  doubles_.memory = at::empty({levels, doubles_.used}, options.dtype(at::kDouble));
  clear();
}

BucketMemory::Pool& BucketMemory::pool_of(int leaf) {
  return leaves_[leaf].scalar_type() == at::kFloat ? floats_ : doubles_;
}

void BucketMemory::clear() {
  floats_.used = 0;
  doubles_.used = 0;
}

Bucket BucketMemory::lay_out(std::vector<int> leaves) {
  Bucket bucket{.leaves = std::move(leaves)};
  if (!owners_.empty()) {
    std::ranges::stable_sort(bucket.leaves, {}, [&](int leaf) { return owners_[leaf]; });
    bucket.owned.resize(ranks_);
  }
  Pool& pool = pool_of(bucket.leaves[0]);
  const int64_t begin = pool.used;
  for (const int index : bucket.leaves) {
    const at::Tensor& leaf = leaves_[index];
    for (int level = 0; level < levels_; ++level) {
      views_[index * levels_ + level] =
          pool.memory[level].narrow(0, pool.used, leaf.numel()).view(leaf.sizes());
    }
    pool.used += padded_elements(leaf);
    if (!owners_.empty()) bucket.owned[owners_[index]] += padded_elements(leaf);
  }
  bucket.levels = pool.memory.slice(1, begin, pool.used).unbind();
  return bucket;
}

std::vector<Bucket> BucketMemory::place(const std::vector<int>& leaves) {
  struct Open {
    std::vector<int> leaves;
    int64_t bytes = 0;
  };
  std::vector<Bucket> buckets;
  std::map<at::ScalarType, Open> open;
  int64_t to_come = 0;
  for (const int index : leaves) to_come += padded_bytes(leaves_[index]);
  for (const int index : leaves) {
    const at::Tensor& leaf = leaves_[index];
    Open& it = open[leaf.scalar_type()];
    it.leaves.push_back(index);
    it.bytes += padded_bytes(leaf);
    to_come -= padded_bytes(leaf);
    // An all-reduce overlaps only the work on later gradients, so the last buckets are smaller.
    if (it.bytes >= std::clamp(to_come / 4, bucket_bytes_ / 16, bucket_bytes_)) {
      buckets.push_back(lay_out(std::exchange(it, {}).leaves));
    }
  }
  for (auto& [type, it] : open) {
    if (!it.leaves.empty()) buckets.push_back(lay_out(std::move(it.leaves)));
  }
  return buckets;
}

}  // namespace lockstep
