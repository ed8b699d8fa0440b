#include "pipeline/metrics/edit_distance_kernel.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace lockstep {

int64_t edit_distance(std::span<const int32_t> a, std::span<const int32_t> b) {
  std::vector<int32_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const int32_t token : a) {
    int32_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const int32_t substituted = diagonal + (token == b[j] ? 0 : 1);
      diagonal = std::exchange(row[j + 1], std::min({substituted, row[j] + 1, row[j + 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace lockstep
