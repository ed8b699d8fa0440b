#pragma once

// Plain layers, under the keys of torch.nn.Conv2d and torch.nn.Linear.

#include <optional>

#include "nn/module.h"
#include "nn/spectral_norm.h"

namespace lockstep {

struct LayerStyle {
  /// Scales PyTorch's starting values, which are uniform on ±1/sqrt(inputs of one output).
  double gain = 1;
  bool spectral_norm = false;
};

/// A layer's `weight` [out, ...] and `bias` [out].
class WeightAndBias {
 public:
  WeightAndBias(const Scope& scope, at::IntArrayRef shape, const LayerStyle& style);

  /// Call this once for each use, since under spectral norm it runs a power iteration.
  at::Tensor weight() const { return normalized_ ? (*normalized_)() : plain_; }
  const at::Tensor& bias() const { return bias_; }

 private:
  std::optional<SpectralNorm> normalized_;
  at::Tensor plain_;
  at::Tensor bias_;
};

/// Takes [B, in, H, W] to [B, out, ceil(H / stride), ceil(W / stride)], padded with zeros. The
/// output has the input's memory layout; channels-last is the faster.
class Conv2d {
 public:
  struct Shape {
    int64_t in;
    int64_t out;
    int64_t kernel = 3;  ///< The kernel's side is odd.
    int64_t stride = 1;
  };

  Conv2d(const Scope& scope, const Shape& shape, const LayerStyle& style = {});
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  Shape shape_;
  WeightAndBias tensors_;
};

/// Takes [..., in] to [..., out].
class Linear {
 public:
  Linear(const Scope& scope, int64_t in, int64_t out, const LayerStyle& style = {});
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  WeightAndBias tensors_;
};

}  // namespace lockstep
