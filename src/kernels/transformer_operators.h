#pragma once

// A transformer's element-wise and row-wise work, wherever its fused CPU block does not run. Each
// is differentiable: a device kernel if `use_device_kernels`, and otherwise ATen's operators.
// `tokens` and `branch` are [B, T, width]; `shift`, `scale` and `gate` are [B, width], in any type.

#include <ATen/core/Tensor.h>

namespace lockstep::device {

/// layer_norm(tokens) * (1 + scale) + shift, computed in the type of `tokens`. Under autocast the
/// result may have the type that a linear layer would round it to.
at::Tensor modulated_norm(const at::Tensor& tokens, const at::Tensor& shift,
                          const at::Tensor& scale, double epsilon);

/// tokens + gate * branch, in the type of `tokens`.
at::Tensor add_gated(const at::Tensor& tokens, const at::Tensor& gate, const at::Tensor& branch);

/// In its tanh form.
at::Tensor gelu(const at::Tensor& x);

}  // namespace lockstep::device
