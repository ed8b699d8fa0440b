#include "pipeline/metrics/metric.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace lockstep {
namespace {

// Rows are small, so one copy costs less than a wait for the device with each sample.
at::Tensor batch_to_split(const std::string& key, const at::Tensor& x, int64_t count) {
  if (x.dim() == 0 || x.size(0) != count) {
    fail_input("'{}' must have a row for each of the {} samples, but is {}", key, count,
               Value(x).describe());
  }
  return x.dim() <= 2 ? x.cpu() : x;
}

Values split_key(const State& state, const std::string& key, int64_t count) {
  const Value& value = state.at(key);
  if (value.is_list() && std::ssize(value.list()) == count) return value.list();
  if (!value.is_tensor()) {
    fail_input(
        "'{}' must be a tensor, or a list with one value for each of the {} samples, but is "
        "{:.200}",
        key, count, value.describe());
  }
  const at::Tensor batch = batch_to_split(key, value.tensor(), count);
  const Padding padding = batch.dim() > 1 ? state.padding(key) : Padding();
  Values samples;
  for (int64_t i = 0; i < count; ++i) samples.emplace_back(padding.crop(batch, i).select(0, 0));
  return samples;
}

}  // namespace

ShownValue shown_number(double number) {
  const auto narrow = static_cast<float>(number);
  if (narrow != number || number == std::round(number)) return number;
  return std::strtod(fmt::format("{}", narrow).c_str(), nullptr);
}

void Metric::declare(Options& options) {
  options.add("prediction", prediction_, "The key of what the model gives.").required();
  options.add("target", target_, "The key of what it should give.").required();
}

std::vector<MetricSample> Metric::samples(const State& state, int64_t count) const {
  const Values predictions = split_key(state, prediction_, count);
  const Values targets = split_key(state, target_, count);
  std::vector<MetricSample> all;
  for (int64_t i = 0; i < count; ++i) all.push_back({predictions[i], targets[i]});
  return all;
}

std::vector<MetricSample> Metric::aligned_samples(at::Tensor prediction, at::Tensor target,
                                                  const Padding& padding, int64_t count) const {
  prediction = batch_to_split(prediction_, prediction, count);
  target = batch_to_split(target_, target, count);
  Padding shared;
  for (const auto& [dim, lengths] : padding.lengths()) {
    const int64_t own = dim + prediction.dim() - target.dim();
    if (own < 1 || prediction.size(own) != target.size(dim)) {
      fail_input("'{}' is {}, which does not match '{}', {}", prediction_,
                 Value(prediction).describe(), target_, Value(target).describe());
    }
    shared.set(own, lengths, prediction.size(own));
  }
  const auto sample = [](const at::Tensor& x, const Padding& ends, int64_t i) {
    return ends.empty() ? x.select(0, i) : ends.crop(x, i).select(0, 0);
  };
  std::vector<MetricSample> all;
  for (int64_t i = 0; i < count; ++i)
    all.push_back({sample(prediction, shared, i), sample(target, padding, i)});
  return all;
}

Metric::Statistic Metric::statistic(ItemResults items) const {
  return [items](const ItemWeights& weights) {
    Lanes sums{};
    Lanes counts{};
    for (size_t i = 0; i < items.size(); ++i) {
      for (size_t lane = 0; lane < weights.lanes; ++lane) {
        const double weight = weights.items[i][lane];
        if (weight != 0) sums[lane] += weight * items[i].sum;  // A PSNR may be infinite.
      }
      weights.add(i, items[i].count, counts);
    }
    for (size_t lane = 0; lane < weights.lanes; ++lane) sums[lane] /= counts[lane];
    return sums;
  };
}

double value_of(const Metric& metric, ItemResults items) {
  if (items.empty() || std::ranges::any_of(items, &ItemResult::has_nan)) return NAN;
  return metric.statistic(items)(ItemWeights::once(items.size()))[0];
}

}  // namespace lockstep
