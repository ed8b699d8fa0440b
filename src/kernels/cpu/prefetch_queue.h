#pragma once

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

/// Cache lines that a tile asks for one at a time, between its products. Asked for together, they
/// would hold all of a core's few line buffers until memory answered, and so stall its loads.
template <class Target, class T>
class PrefetchQueue : Simd<Target, T> {
  using S = Simd<Target, T>;

 public:
  static constexpr int64_t kStepsPerLine = 4;

  /// The queue serves a tile that sums `depth` products.
  [[gnu::always_inline]] explicit PrefetchQueue(int64_t depth)
      : limit_(lines_ + S::min(depth / kStepsPerLine, kCapacity)) {}
  PrefetchQueue(const PrefetchQueue&) = delete;
  PrefetchQueue& operator=(const PrefetchQueue&) = delete;

  /// Queues a line for `Simd::prefetch`, or fetches it at once if the tile has no time for more.
  [[gnu::always_inline]] void add(const T* base, int64_t offset) {
    if (end_ == limit_) return S::prefetch(base, offset);
    *end_++ = S::address(base, offset);
  }

  [[gnu::always_inline]] const uintptr_t* begin() const { return lines_; }
  [[gnu::always_inline]] const uintptr_t* end() const { return end_; }

 private:
  static constexpr int64_t kCapacity = Target::kBlockDepth / kStepsPerLine;

  uintptr_t lines_[kCapacity];
  uintptr_t* end_ = lines_;
  const uintptr_t* limit_;
};

}  // namespace lockstep::kernels
