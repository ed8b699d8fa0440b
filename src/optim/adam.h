#pragma once

#include "optim/optimizer.h"

namespace lockstep {

/// Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), equal to torch.optim's.
struct AdamType : OptimizerType {
  explicit AdamType(bool decoupled_decay = false)
      : decoupled(decoupled_decay), weight_decay(decoupled_decay ? 0.01 : 0) {}

  void declare(Options& options) override;
  void validate() override;
  std::unique_ptr<Optimizer> build(const NamedTensors& parameters) const override;
  double base_lr() const override { return lr; }
  int64_t state_copies() const override { return 2; }

  bool decoupled;
  double lr = 1e-3;
  std::vector<double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay;
  /// Takes the path of other devices on the CPU too, so that it can be tested there.
  bool use_aten = false;
};

}  // namespace lockstep
