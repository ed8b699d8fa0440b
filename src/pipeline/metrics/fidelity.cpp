// How close a signal is to its original: PSNR, and SSIM (Wang, Bovik, Sheikh and Simoncelli, 2004).

#include <ATen/ATen.h>

#include <cmath>

#include "pipeline/metrics/metric.h"

namespace lockstep {
namespace {

class FidelityMetric : public Metric {
 public:
  void declare(Options& options) override {
    Metric::declare(options);
    options
        .add("data_range", range_,
             "The span of the possible values, such as 2 for -1 to 1. By default they must lie "
             "from 0 to 1.")
        .above(0);
    options.add("border", border_, "Leaves out this many pixels at each edge.").at_least(0);
    options.add("luma", luma_, "Compares only the Y of BT.601, for RGB pictures that start at 0.");
  }
  std::optional<std::string> mode() const override { return "max"; }

  std::vector<MetricSample> samples(const State& state, int64_t count) const override {
    const at::Tensor& given = state.tensor(prediction());
    const at::Tensor& wanted = state.tensor(target());
    if (given.sizes() != wanted.sizes()) {
      fail_input("'{}' is {}, but must have the shape of '{}', which is {}", prediction(),
                 format_shape(given.sizes()), target(), format_shape(wanted.sizes()));
    }
    return aligned_samples(given, wanted, state.padding(target()), count);
  }

  ItemResult measure(const MetricItem& item) const override {
    double total = 0;
    double values = 0;
    for (const MetricSample& part : item.parts) {
      if (part.target.tensor().numel() == 0) continue;
      check_range(part.target.tensor());
      const at::Tensor each =
          compare(prepared(part.prediction.tensor()), prepared(part.target.tensor()));
      total += each.sum().item<double>();
      values += static_cast<double>(each.numel());
    }
    if (values == 0) return {};
    const double score = score_of(total / values);
    return {.score = score, .has_nan = std::isnan(score), .sum = score, .count = 1};
  }

 protected:
  double range() const { return range_.value_or(1); }
  // Compares two float64 samples place by place. The item's score follows from the mean.
  virtual at::Tensor compare(const at::Tensor& given, const at::Tensor& wanted) const = 0;
  virtual double score_of(double mean) const { return mean; }

 private:
  void check_range(const at::Tensor& wanted) const {
    if (range_) return;
    constexpr double kOvershoot = 0.25;  // Resampling a picture rings at its edges.
    const auto least = wanted.min().item<double>();
    const auto most = wanted.max().item<double>();
    if (least < -kOvershoot || most > 1 + kOvershoot) {
      fail_input("'{}' runs from {:.4g} to {:.4g}, and not from 0 to 1; set 'data_range'", target(),
                 least, most);
    }
  }

  at::Tensor prepared(const at::Tensor& sample) const {
    at::Tensor x = sample.to(at::kDouble);
    if (luma_) {
      if (x.dim() != 3 || x.size(0) != 3)
        fail_input("'luma' needs pictures [3, H, W], but a sample is {}", format_shape(x.sizes()));
      x = ((x[0] * 65.481) + (x[1] * 128.553) + (x[2] * 24.966) + (16 * range())) / 255;
    }
    if (border_ == 0) return x;
    if (x.dim() < 2 || std::min(x.size(-1), x.size(-2)) <= 2 * border_)
      fail_input("border = {} leaves nothing of a sample {}", border_, format_shape(x.sizes()));
    return x.slice(-2, border_, -border_).slice(-1, border_, -border_);
  }

  std::optional<double> range_;
  int64_t border_ = 0;
  bool luma_ = false;
};

class PsnrMetric final : public FidelityMetric {
  at::Tensor compare(const at::Tensor& given, const at::Tensor& wanted) const override {
    return (given - wanted).square();
  }
  double score_of(double mean) const override { return 10 * std::log10(range() * range() / mean); }
};

class SsimMetric final : public FidelityMetric {
 public:
  void declare(Options& options) override {
    FidelityMetric::declare(options);
    options.add("gaussian", gaussian_,
                "Takes the paper's Gaussian window of 11 pixels, and not scikit-image's uniform "
                "one of 7.");
  }

 private:
  at::Tensor compare(const at::Tensor& given, const at::Tensor& wanted) const override {
    const int64_t side = gaussian_ ? 11 : 7;
    if (given.dim() < 2 || given.dim() > 3 || std::min(given.size(-1), given.size(-2)) < side) {
      fail_input("it needs pictures [C, H, W] or [H, W] of at least {0}x{0}, but a sample is {1}",
                 side, format_shape(given.sizes()));
    }
    const std::vector<double> taps = window(side);
    const at::Tensor mean_x = blurred(given, taps);
    const at::Tensor mean_y = blurred(wanted, taps);
    const at::Tensor product = mean_x * mean_y;
    const at::Tensor squares = mean_x.square() + mean_y.square();
    const auto pixels = static_cast<double>(side * side);
    const double unbias = gaussian_ ? 1 : pixels / (pixels - 1);
    const at::Tensor covariance = (blurred(given * wanted, taps) - product) * unbias;
    const at::Tensor variances =
        (blurred(given.square() + wanted.square(), taps) - squares) * unbias;
    const double c1 = std::pow(0.01 * range(), 2);
    const double c2 = std::pow(0.03 * range(), 2);
    return ((2 * product) + c1) * ((2 * covariance) + c2) / ((squares + c1) * (variances + c2));
  }

  std::vector<double> window(int64_t side) const {
    constexpr double kSigma = 1.5;
    std::vector<double> taps;
    double total = 0;
    for (int64_t offset = -(side / 2); offset <= side / 2; ++offset) {
      const double distance = static_cast<double>(offset) / kSigma;
      total += taps.emplace_back(gaussian_ ? std::exp(-distance * distance / 2) : 1);
    }
    for (double& tap : taps) tap /= total;
    return taps;
  }

  // Only the windows that lie wholly inside the picture are kept.
  static at::Tensor blurred(at::Tensor x, const std::vector<double>& taps) {
    for (const int64_t dim : {-2, -1}) {
      const int64_t size = x.size(dim) - std::ssize(taps) + 1;
      const at::Tensor sum = x.narrow(dim, 0, size) * taps[0];
      for (int64_t i = 1; i < std::ssize(taps); ++i) sum.add_(x.narrow(dim, i, size), taps[i]);
      x = sum;
    }
    return x;
  }

  bool gaussian_ = false;
};

}  // namespace

void add_fidelity_metrics(Registry<Metric>& all) {
  all.add<PsnrMetric>("psnr", "The mean of the items' peak signal-to-noise ratios, in decibels.");
  all.add<SsimMetric>("ssim", "The mean of the pictures' structural similarities.");
}

}  // namespace lockstep
