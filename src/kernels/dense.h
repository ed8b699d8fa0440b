#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace lockstep {

enum class DenseActivation : uint8_t { kNone, kTanh, kRelu };

/// Computes `activation(linear(x, weight, bias))` for x [rows, inputs] and weight [outputs,
/// inputs]. On the CPU it is one node, which writes its gradients where the reducer wants them.
at::Tensor dense(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                 DenseActivation activation);

}  // namespace lockstep
