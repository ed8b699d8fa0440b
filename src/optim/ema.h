#pragma once

#include <optional>

#include "config/options.h"
#include "core/tensor/value.h"

namespace lockstep {

struct EmaOptions {
  std::optional<double> rate;
  std::optional<double> half_life;
  bool warmup = true;
  double ramp = 0.05;

  void declare(Options& options);
  void validate() const;
};

/// An exponential moving average of parameters, kept in tensors that the caller owns.
class Ema {
 public:
  /// `averages` and `parameters` match one to one. Each update stands for `batch` samples.
  Ema(const EmaOptions& options, const NamedTensors& averages, const NamedTensors& parameters,
      int64_t batch = 1);

  /// Follows one update of the parameters, unless `skip` (a boolean on their device) is set.
  void update(const at::Tensor& skip);
  /// The number of updates so far, an int64 scalar. Loading writes into it.
  const at::Tensor& updates() const { return updates_; }

 private:
  /// The share of the average that the next update keeps: a float64 scalar.
  at::Tensor kept_share() const;

  EmaOptions options_;
  int64_t batch_;
  std::vector<at::Tensor> averages_;
  std::vector<at::Tensor> parameters_;
  at::Tensor updates_;
};

}  // namespace lockstep
