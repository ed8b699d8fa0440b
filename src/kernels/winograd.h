#pragma once

#include "kernels/convolution.h"

namespace lockstep {

/// Implements `convolve` for a 3x3 kernel at stride 1, on float32 or float64 CPU tensors whose
/// shapes agree. The number of threads changes only the last bits of the weight's and the bias's
/// gradients.
at::Tensor winograd_convolve(const std::vector<ConvolutionInput>& inputs, const at::Tensor& weight,
                             const at::Tensor& bias, const ConvolutionStyle& style);

}  // namespace lockstep
