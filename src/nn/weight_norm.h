#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "nn/batched_weight.h"
#include "nn/module.h"

namespace lockstep {

/// The parameters of a layer under weight normalisation (Salimans and Kingma, 2016), with the names
/// and starting values that `torch.nn.utils.weight_norm` gives a convolution.
struct NormedParameters {
  /// `shape` is the weight's, outputs first.
  NormedParameters(const Scope& scope, at::IntArrayRef shape);

  at::Tensor bias;       ///< "bias" [outputs]
  at::Tensor gain;       ///< "weight_g" [outputs, 1, ...]
  at::Tensor direction;  ///< "weight_v"
};

/// gain * direction / |direction|, with one norm an output, in the direction's shape.
class WeightNorm : public BatchedWeight {
 public:
  /// `order`, an int32 permutation on the weight's device, lays out each output's weights for a
  /// kernel: element i of its flattened row comes from element order[i] of the direction's.
  explicit WeightNorm(const NormedParameters& parameters, at::Tensor order = {});

  void refresh() override;
  /// Gives the gain's gradient, and the direction's in the memory of `gradient`.
  std::vector<at::Tensor> backward(const at::Tensor& gradient) override;

  /// ATen's operators work in batches. lockstep's own kernels take one weight at a time.
  std::optional<BatchKey> batch_key() override;
  void refresh_batch(const Batch& batch) override;
  std::vector<SourceGradients> backward_batch(const Batch& batch,
                                              const std::vector<at::Tensor>& gradients) override;

 private:
  int64_t row_length() const { return sources[1].numel() / sources[1].size(0); }
  at::Tensor as_rows(const at::Tensor& weight) const { return weight.view({-1, row_length()}); }

  at::Tensor order_;
  at::Tensor inverse_order_;                // The inverse is made when first needed.
  std::optional<uint64_t> order_checksum_;  // The checksum is made when first needed.
};

}  // namespace lockstep
