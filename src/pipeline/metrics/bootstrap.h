#pragma once

#include <optional>

#include "core/random.h"
#include "pipeline/metrics/metric.h"

namespace lockstep {

inline constexpr double kConfidence = 0.95;
/// A metric that can afford fewer resamples than this gets no interval unasked.
inline constexpr int64_t kFewestResamples = 100;

struct BootstrapInterval {
  double low = 0;
  double high = 0;
  int64_t resamples = 0;  ///< Those on which the metric was defined.
};

/// Gives the percentile interval over resamples of the items (Efron, 1979), as a function of `key`.
/// By default it takes 1,000 resamples, or as many as the metric can afford. There is no interval
/// if those are too few, if most resamples have no value, or for one item.
std::optional<BootstrapInterval> bootstrap_interval(const Metric& metric, ItemResults items,
                                                    Key key, std::optional<int64_t> resamples);

}  // namespace lockstep
