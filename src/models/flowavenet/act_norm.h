#pragma once

#include <ATen/TensorOperators.h>

#include <string>
#include <vector>

#include "nn/module.h"

namespace lockstep::flowavenet {

/// y = scale * (x + loc), a channel at a time, on [batch, channels, time] (Kingma and Dhariwal,
/// "Glow", 2018). It starts as the identity.
class ActNorm {
 public:
  ActNorm(const Scope& scope, int64_t channels);

  at::Tensor forward(const at::Tensor& x) const { return scale_ * (x + loc_); }
  at::Tensor inverse(const at::Tensor& y) const { return y / scale_ - loc_; }
  /// The log-determinant of one time step: a scalar.
  at::Tensor log_determinant() const { return scale_.abs().log().sum(); }

  /// Gives each channel zero mean and unit deviation over all micro-batches, of which `inputs` are
  /// this rank's. Parameters named in `loaded` stay. Collective through `sum`; without autograd.
  void initialize(const std::vector<at::Tensor>& inputs, const SumOverMicroBatches& sum,
                  const std::vector<std::string>& loaded) const;

 private:
  std::string prefix_;
  at::Tensor loc_;
  at::Tensor scale_;
};

}  // namespace lockstep::flowavenet
