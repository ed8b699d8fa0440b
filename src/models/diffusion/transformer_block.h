#pragma once

// The adaLN-Zero block of Peebles and Xie, "Scalable Diffusion Models with Transformers" (2023).

#include <ATen/core/Tensor.h>

#include <array>

namespace lockstep::diffusion {

/// A linear layer's `weight` [out, in] and `bias` [out].
struct Affine {
  at::Tensor weight;
  at::Tensor bias;

  at::Tensor operator()(const at::Tensor& x) const;
};

/// Self-attention and then an MLP, each on a modulated norm of the tokens and added through a gate.
struct TransformerBlock {
  enum Layer : uint8_t {
    kModulation,  ///< Gives shift, scale and gate of the attention, then those of the MLP.
    kQkv,         ///< Gives all queries, all keys and all values, each head by head.
    kProjection,
    kExpansion,
    kContraction,
    kLayers,
  };
  std::array<Affine, kLayers> layers;
  int64_t heads = 1;

  /// `tokens` are [B, T, width] and `condition` is [B, its own width]. On the CPU this is one node
  /// of the graph, which has no second derivative.
  at::Tensor operator()(const at::Tensor& tokens, const at::Tensor& condition) const;
};

}  // namespace lockstep::diffusion
