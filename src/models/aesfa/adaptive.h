#pragma once

// Convolutions whose kernels are predicted from a style (Chandran and others, "Adaptive
// Convolutions for Structure-Aware Style Transfer", 2021), under the keys that AesFA gives them.

#include "nn/layers.h"

namespace lockstep::aesfa {

/// A grouped convolution for each of B styles: `weight` [B, C, d, k, k] and `bias` [B, C].
struct PredictedKernels {
  at::Tensor weight;
  at::Tensor bias;
};

class KernelPredictor {
 public:
  struct Shape {
    int64_t style;     ///< The channels of a style code.
    int64_t channels;  ///< C, of the maps to convolve.
    int64_t group;     ///< d, which divides C.
    int64_t kernel;    ///< k, which is odd.
  };

  /// A wrong shape throws `InputError`.
  KernelPredictor(const Scope& scope, const Shape& shape);
  /// Takes codes [B, style, k, k]. The spatial and the pointwise kernel come as their product.
  PredictedKernels operator()(const at::Tensor& code) const;

 private:
  Shape shape_;
  WeightAndBias spatial_;
  WeightAndBias pointwise_;
  WeightAndBias bias_;
};

/// Instance norm, the predicted convolution, a learned 3x3 one and a leaky ReLU of `slope`.
class AdaptiveConv {
 public:
  AdaptiveConv(const Scope& scope, int64_t channels, double slope);
  /// `kernels` are for each sample of `x`, or one for all. Moving `x` in frees it early.
  at::Tensor operator()(at::Tensor x, const PredictedKernels& kernels) const;

 private:
  WeightAndBias conv_;
  double slope_;
};

}  // namespace lockstep::aesfa
