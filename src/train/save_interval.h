#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace lockstep {

/// The seconds between saves that lose least time to saving and to failures together: the square
/// root of twice the cost of a save times the mean time between failures (Young, 1974).
inline double best_save_interval(double save_seconds, double seconds_run, int64_t failures) {
  // A run that has never failed is taken to fail once a day, and is spared frequent saves.
  constexpr double kDay = 86'400;
  constexpr double kShortestWithoutFailures = 600;
  const double between =
      failures > 0 ? seconds_run / static_cast<double>(failures) : std::max(seconds_run, kDay);
  const double shortest = failures > 0 ? std::max(1.0, 2 * save_seconds) : kShortestWithoutFailures;
  return std::max(std::sqrt(2 * save_seconds * between), shortest);
}

}  // namespace lockstep
