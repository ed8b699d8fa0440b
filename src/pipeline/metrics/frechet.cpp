// The Fréchet distance between Gaussians that are fitted to two sets of features, as in FID (Heusel
// et al., 2017) and FAD (Kilgour et al., 2019).

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "pipeline/metrics/metric.h"

namespace lockstep {
namespace {

struct FittedGaussian {
  at::Tensor mean;
  at::Tensor root;  // Its transpose times itself is the covariance.
};

// The features stay as the items keep them, and only a block at a time is widened to float64.
FittedGaussian fit_gaussian(ItemResults items, size_t side, const ItemWeights& weights,
                            size_t lane) {
  constexpr size_t kBlock = 8192;
  const auto features = [&](size_t i) { return items[i].kept.list()[side].tensor(); };
  const int64_t width = features(0).numel();
  // With a column of ones in front, a QR factorisation finds the mean and takes it out.
  at::Tensor factor = at::zeros({0, width + 1}, at::kDouble);
  for (size_t first = 0; first < items.size(); first += kBlock) {
    std::vector<at::Tensor> rows;
    for (size_t i = first; i < std::min(first + kBlock, items.size()); ++i)
      rows.insert(rows.end(), weights.items[i][lane], features(i));
    if (rows.empty()) continue;
    const at::Tensor block = at::constant_pad_nd(at::stack(rows).to(at::kDouble), {1, 0}, 1);
    factor = std::get<1>(at::linalg_qr(at::cat({factor, block}), "r"));
  }
  const double degrees = static_cast<double>(items.size()) - 1;
  return {factor[0].slice(0, 1) / factor[0][0],
          factor.slice(0, 1).slice(1, 1) / std::sqrt(degrees)};
}

// The trace of the root of the covariances' product is the sum of these singular values, which
// stay accurate where there are fewer items than features.
double frechet_distance(const FittedGaussian& a, const FittedGaussian& b) {
  const at::Tensor shared = at::linalg_svdvals(a.root.mm(b.root.t())).sum();
  const at::Tensor spread = a.root.square().sum() + b.root.square().sum() - (2 * shared);
  return std::max(((a.mean - b.mean).square().sum() + spread).item<double>(), 0.0);
}

class FrechetMetric final : public Metric {
 public:
  std::optional<std::string> mode() const override { return "min"; }
  bool is_shifted_by_repeats() const override { return true; }

  ItemResult measure(const MetricItem& item) const override {
    const at::Tensor given = features_of(item, &MetricSample::prediction, prediction());
    const at::Tensor wanted = features_of(item, &MetricSample::target, target());
    if (given.numel() != wanted.numel()) {
      fail_input("'{}' has {} features, but '{}' has {}", prediction(), given.numel(), target(),
                 wanted.numel());
    }
    return {.has_nan = !given.isfinite().logical_and(wanted.isfinite()).all().item<bool>(),
            .count = static_cast<double>(given.numel()),
            .kept = Values{given, wanted}};
  }

  Statistic statistic(ItemResults items) const override {
    if (items.size() < 2) fail_input("a covariance needs at least two items");
    if (std::ranges::any_of(items, [&](const auto& item) { return item.count != items[0].count; }))
      fail_input("the items differ in their number of features; pool '{}' first", prediction());
    return [items](const ItemWeights& weights) {
      Lanes values{};
      for (size_t lane = 0; lane < weights.lanes; ++lane) {
        values[lane] = frechet_distance(fit_gaussian(items, 0, weights, lane),
                                        fit_gaussian(items, 1, weights, lane));
      }
      return values;
    };
  }

  int64_t affordable_resamples(ItemResults items) const override {
    constexpr double kOperations = 5e11;  // This is about half a minute on one core.
    constexpr double kOperationsToGather = 1e4;
    const auto count = static_cast<double>(items.size());
    const double width = items[0].count;
    const double rank = std::min(count, width);
    const double each =
        (count * ((4 * width * rank) + kOperationsToGather)) + (10 * width * rank * rank);
    return static_cast<int64_t>(kOperations / each);
  }

 private:
  // An item's features are the mean of its crops'.
  static at::Tensor features_of(const MetricItem& item, Value MetricSample::* side,
                                const std::string& key) {
    std::vector<at::Tensor> parts;
    for (const MetricSample& part : item.parts) {
      const at::Tensor x = (part.*side).tensor().squeeze();
      if (x.dim() > 1 || !x.is_floating_point()) {
        fail_input("'{}' must be features [B, D], but a sample of it is {}; pool it first", key,
                   (part.*side).describe());
      }
      parts.push_back(x.reshape(-1).cpu());
    }
    return at::stack(parts).mean(0);
  }
};

}  // namespace

void add_frechet_metric(Registry<Metric>& all) {
  all.add<FrechetMetric>("frechet",
                         "The Fréchet distance between two sets of features, as in FID.");
}

}  // namespace lockstep
