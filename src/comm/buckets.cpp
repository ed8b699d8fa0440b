#include "comm/buckets.h"

#include <ATen/ops/empty.h>

#include <map>

#include "core/error.h"

namespace lockstep {
namespace {

// Every leaf is as well aligned as a tensor of its own, since a kernel's choice of algorithm, and
// so its bits, can depend on that. The padding travels with the rest, and is never read.
int64_t padded_elements(const at::Tensor& leaf) {
  const int64_t unit = (leaf.is_cpu() ? 64 : 512) / leaf.element_size();
  return (leaf.numel() + unit - 1) / unit * unit;
}

}  // namespace

BucketMemory::BucketMemory(const NamedTensors& leaves, int levels, int64_t bucket_bytes)
    : levels_(levels), bucket_bytes_(bucket_bytes), views_(leaves.size() * levels) {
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

std::vector<Bucket> BucketMemory::place(const std::vector<int>& leaves) {
  struct Open {
    Bucket bucket;
    int64_t begin = 0;
  };
  std::vector<Bucket> buckets;
  std::map<at::ScalarType, Open> open;
  const auto close = [&](Open& it) {
    const Pool& pool = pool_of(it.bucket.leaves[0]);
    it.bucket.levels = pool.memory.slice(1, it.begin, pool.used).unbind();
    buckets.push_back(std::exchange(it.bucket, {}));
  };
  for (const int index : leaves) {
    const at::Tensor& leaf = leaves_[index];
    Pool& pool = pool_of(index);
    Open& it = open[leaf.scalar_type()];
    if (it.bucket.leaves.empty()) it.begin = pool.used;
    it.bucket.leaves.push_back(index);
    for (int level = 0; level < levels_; ++level) {
      views_[index * levels_ + level] =
          pool.memory[level].narrow(0, pool.used, leaf.numel()).view(leaf.sizes());
    }
    pool.used += padded_elements(leaf);
    if ((pool.used - it.begin) * leaf.element_size() >= bucket_bytes_) close(it);
  }
  for (auto& [type, it] : open) {
    if (!it.bucket.leaves.empty()) close(it);
  }
  return buckets;
}

}  // namespace lockstep
