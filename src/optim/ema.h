#pragma once

#include "core/options.h"
#include "core/tensor/value.h"

namespace lockstep {

struct EmaOptions {
  double rate = 0.999;
  bool warmup = true;

  void declare(Options& options);
};

/// An exponential moving average of parameters, kept in tensors that the caller owns.
class Ema {
 public:
  /// `averages` and `parameters` match one to one.
  Ema(const EmaOptions& options, const NamedTensors& averages, const NamedTensors& parameters);

  /// Follows one update of the parameters, unless `skip` (a boolean on their device) is set.
  void update(const at::Tensor& skip);
  /// The number of updates so far, an int64 scalar. Loading writes into it.
  const at::Tensor& updates() const { return updates_; }

 private:
  EmaOptions options_;
  std::vector<at::Tensor> averages_;
  std::vector<at::Tensor> parameters_;
  at::Tensor updates_;
};

}  // namespace lockstep
