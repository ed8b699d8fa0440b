#pragma once

#include <cstdint>
#include <vector>

#include "pipeline/metrics/weights.h"

namespace lockstep {

/// One class's positions in order of falling score. They are sorted once for all resamples.
class ClassRanking {
 public:
  struct Position {
    double score;  ///< It must not be NaN.
    uint32_t item;
    bool positive;
  };
  static constexpr size_t kMostItems = size_t{1} << 29U;

  /// What the area under either curve follows from, for each resample.
  struct Sums {
    Lanes positives{};
    Lanes precisions{};  ///< The precision at each positive's score.
    Lanes inversions{};  ///< The negatives above each positive, where an equal one counts half.
  };

  /// Reorders and shortens `positions`.
  explicit ClassRanking(std::vector<Position>& positions);
  Sums sums(const ItemWeights& weights) const;

 private:
  std::vector<uint32_t> entries_;  // Each holds an item's number above three flags.
};

}  // namespace lockstep
