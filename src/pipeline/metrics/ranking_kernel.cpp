#include "pipeline/metrics/ranking_kernel.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace lockstep {
namespace {

constexpr uint32_t kIsPositive = 1;
// These mark the ends of a run of equal scores that holds a positive.
constexpr uint32_t kOpensTie = 2;
constexpr uint32_t kClosesTie = 4;
constexpr uint32_t kFlagBits = 3;

}  // namespace

ClassRanking::ClassRanking(std::vector<Position>& positions) {
  // What lies below every positive changes no sum, and for a good model that is nearly all.
  double lowest = INFINITY;
  for (const Position& position : positions) {
    if (position.positive) lowest = std::min(lowest, position.score);
  }
  std::erase_if(positions, [lowest](const Position& position) { return position.score < lowest; });
  std::ranges::sort(positions, std::greater(), &Position::score);
  entries_.reserve(positions.size());
  for (size_t start = 0, end = 0; start < positions.size(); start = end) {
    bool has_positive = false;
    for (; end < positions.size() && positions[end].score == positions[start].score; ++end) {
      has_positive = has_positive || positions[end].positive;
      entries_.push_back((positions[end].item << kFlagBits) |
                         (positions[end].positive ? kIsPositive : 0));
    }
    if (!has_positive) continue;
    entries_[start] |= kOpensTie;
    entries_[end - 1] |= kClosesTie;
  }
}

ClassRanking::Sums ClassRanking::sums(const ItemWeights& weights) const {
  Sums sums;
  std::array<uint32_t, kLanes> positives{};
  std::array<uint32_t, kLanes> negatives{};
  std::array<uint32_t, kLanes> negatives_above{};
  for (const uint32_t entry : entries_) {
    if ((entry & kOpensTie) != 0) negatives_above = negatives;
    // The copy tells the compiler that the bytes are not the sums, so that it can use vectors.
    const std::array<uint8_t, kLanes> counts = weights.items[entry >> kFlagBits];
    auto& seen = (entry & kIsPositive) != 0 ? positives : negatives;
    for (size_t lane = 0; lane < kLanes; ++lane) seen[lane] += counts[lane];
    if ((entry & kClosesTie) == 0) continue;
    for (size_t lane = 0; lane < weights.lanes; ++lane) {
      const double found = positives[lane];
      const double added = found - sums.positives[lane];
      if (added == 0) continue;
      sums.positives[lane] = found;
      sums.precisions[lane] += added * found / (found + negatives[lane]);
      sums.inversions[lane] += added * ((0.5 * negatives_above[lane]) + (0.5 * negatives[lane]));
    }
  }
  return sums;
}

}  // namespace lockstep
