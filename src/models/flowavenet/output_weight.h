#pragma once

#include "nn/batched_weight.h"
#include "nn/module.h"

namespace lockstep::flowavenet {

/// A WaveNet's last convolution, which starts at zero, times exp(3 * scale). It is a part of a
/// `MergedWeight`, and its value is the weight [outputs, width] followed by the bias [outputs].
class OutputWeight : public BatchedWeight {
 public:
  OutputWeight(const Scope& scope, int64_t outputs, int64_t width);

  std::optional<BatchKey> batch_key() override;
  void refresh_batch(const Batch& batch) override;
  std::vector<SourceGradients> backward_batch(const Batch& batch,
                                              const std::vector<at::Tensor>& gradients) override;

 private:
  int64_t width() const { return sources[0].size(1); }
};

}  // namespace lockstep::flowavenet
