#pragma once

// These are a transformer's element-wise and row-wise operators. Each is differentiable.
// `tokens` and `branch` are [B, T, width]; `shift`, `scale` and `gate` are [B, width], in any type.

#include <ATen/core/Tensor.h>

namespace lockstep {

inline constexpr double kLayerNormEpsilon = 1e-6;

/// Computes layer_norm(tokens) * (1 + scale) + shift, in the type of `tokens`. Under autocast the
/// result may have the type that a linear layer would round it to.
at::Tensor modulated_norm(const at::Tensor& tokens, const at::Tensor& shift,
                          const at::Tensor& scale, double epsilon = kLayerNormEpsilon);

/// Computes tokens + gate * branch, in the type of `tokens`.
at::Tensor add_gated(const at::Tensor& tokens, const at::Tensor& gate, const at::Tensor& branch);

/// Computes the GELU in its tanh approximation.
at::Tensor tanh_gelu(const at::Tensor& x);

}  // namespace lockstep
