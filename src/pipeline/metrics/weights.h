#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep {

/// A metric is computed for this many resamples of the items in one pass over them.
inline constexpr size_t kLanes = 64;

/// One number for each resample.
using Lanes = std::array<double, kLanes>;

/// How often each item counts in each of several resamples.
struct ItemWeights {
  size_t lanes = 1;  ///< The resamples in use. The others' weights are zero.
  std::vector<std::array<uint8_t, kLanes>> items;

  /// Makes one resample, which is the set itself.
  static ItemWeights once(size_t count) { return {1, {count, {1}}}; }

  /// Adds `amount` to each resample's total as often as it holds the item.
  void add(size_t item, double amount, Lanes& totals) const {
    for (size_t lane = 0; lane < lanes; ++lane) totals[lane] += amount * items[item][lane];
  }
};

}  // namespace lockstep
