#include "comm/partition.h"

namespace lockstep {

// Halves the ranks as the sum tree halves its terms, so that the two agree wherever they can.
Range partition(int64_t count, int rank, int size) {
  Range range{0, count};
  while (size > 1) {
    const int left = (size + 1) / 2;
    const int64_t split = range.begin + (range.size() * left + size - 1) / size;
    if (rank < left) {
      range.end = split;
      size = left;
    } else {
      range.begin = split;
      rank -= left;
      size -= left;
    }
  }
  return range;
}

}  // namespace lockstep
