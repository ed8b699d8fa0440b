#include "pipeline/metrics/bootstrap.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr int64_t kUsualResamples = 1000;

// The chance that a resample holds one item 256 times is below 1e-500.
ItemWeights draw_resamples(Key key, size_t items, int64_t first, int64_t count) {
  ItemWeights weights{static_cast<size_t>(count), {items, std::array<uint8_t, kLanes>{}}};
  for (int64_t lane = 0; lane < count; ++lane) {
    const Key own = key.fold(first + lane);
    for (size_t draw = 0; draw < items; ++draw) ++weights.items[own.draw(draw) % items][lane];
  }
  return weights;
}

double quantile_of_sorted(const std::vector<double>& values, double share) {
  const double place = share * static_cast<double>(values.size() - 1);
  const double below = values[static_cast<size_t>(std::floor(place))];
  const double above = values[static_cast<size_t>(std::ceil(place))];
  return below == above ? below : below + ((place - std::floor(place)) * (above - below));
}

}  // namespace

std::optional<BootstrapInterval> bootstrap_interval(const Metric& metric, ItemResults items,
                                                    Key key, std::optional<int64_t> resamples) {
  if (items.size() < 2 || std::ranges::any_of(items, &ItemResult::has_nan)) return {};
  const int64_t wanted =
      resamples.value_or(std::min(kUsualResamples, metric.affordable_resamples(items)));
  if (wanted < (resamples ? 1 : kFewestResamples)) return {};
  const Metric::Statistic statistic = metric.statistic(items);
  std::vector<double> values;
  for (int64_t first = 0; first < wanted; first += int64_t{kLanes}) {
    const int64_t count = std::min(int64_t{kLanes}, wanted - first);
    const Lanes block = statistic(draw_resamples(key, items.size(), first, count));
    for (const double value : std::span(block).first(count)) {
      if (!std::isnan(value)) values.push_back(value);
    }
  }
  if (2 * std::ssize(values) <= wanted) return {};
  std::ranges::sort(values);
  const double tail = (1 - kConfidence) / 2;
  BootstrapInterval interval{quantile_of_sorted(values, tail), quantile_of_sorted(values, 1 - tail),
                             std::ssize(values)};
  if (metric.is_shifted_by_repeats()) {
    const double shift =
        quantile_of_sorted(values, 0.5) - statistic(ItemWeights::once(items.size()))[0];
    interval.low = std::max(interval.low - shift, 0.0);
    interval.high -= shift;
  }
  return interval;
}

}  // namespace lockstep
