#pragma once

#include <cstdint>

namespace lockstep {

/// The numbers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return begin == end; }
  bool operator==(const Range&) const = default;
};

/// Returns the range of 0 .. count-1 that `rank` of `size` takes. Ranges follow in rank order and
/// differ in length by at most one; rank 0's is a longest, and some are empty if `count < size`.
/// Where `size` is a power of two, each is one subtree of Note [the sum tree].
Range partition(int64_t count, int rank, int size);

}  // namespace lockstep
