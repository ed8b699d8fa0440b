#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace lockstep {

/// Stands for the matrix weight[r][c] = gain[r] * direction[r][order[c]] / |direction[r]|.
struct NormedMatrix {
  at::Tensor gain;           ///< [rows, 1]
  at::Tensor direction;      ///< [rows, columns]
  at::Tensor order;          ///< An int32 permutation, or undefined for the identity.
  at::Tensor inverse_order;  ///< Only the backward pass of `Backend::kAten` needs it.
};

/// Computes the matrix, without autograd. A CPU or CUDA kernel writes it into `out` and returns
/// that; ATen's reference ignores `out`, and returns new memory.
at::Tensor weight_norm(const NormedMatrix& matrix, const at::Tensor& out);

/// Returns the gradients of the gain and of the direction, given the matrix's. A CPU or CUDA kernel
/// overwrites `gradient` with the direction's; ATen's reference returns new memory.
std::pair<at::Tensor, at::Tensor> weight_norm_backward(const NormedMatrix& matrix,
                                                       const at::Tensor& gradient);

}  // namespace lockstep
