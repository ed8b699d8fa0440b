#pragma once

#include <memory>
#include <vector>

#include "nn/batched_weight.h"

namespace lockstep::flowavenet {

/// Several derived weights end to end in one flat tensor. A fused layer then has one leaf, and
/// neighbouring matrices can be used as one.
class MergedWeight : public CompositeWeight {
 public:
  explicit MergedWeight(std::vector<Part> parts);

  void refresh() override;
  std::vector<at::Tensor> backward(const at::Tensor& gradient) override;
  const std::vector<Part>& parts() const override { return parts_; }

 private:
  std::vector<Part> parts_;
};

/// The sum of one or more parameters of one shape, such as the biases of layers that are added.
class SummedWeight : public BatchedWeight {
 public:
  explicit SummedWeight(std::vector<at::Tensor> terms) { sources = std::move(terms); }

  std::optional<BatchKey> batch_key() override { return BatchKey{sources.size()}; }
  void refresh_batch(const Batch& batch) override;
  std::vector<SourceGradients> backward_batch(const Batch& batch,
                                              const std::vector<at::Tensor>& gradients) override;
};

}  // namespace lockstep::flowavenet
