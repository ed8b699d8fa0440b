#pragma once

// Two feature maps have the same distribution if they are equal once each channel is sorted (Zhang
// and others, "Exact Feature Distribution Matching", 2022).

#include "pipeline/losses/operands.h"

namespace lockstep {

/// `maps` [B, C, ...], with the true part of each channel of each sample sorted. Padding becomes 0.
at::Tensor sort_true_channels(const at::Tensor& maps, const Padding& padding);
/// The same for each tensor.
Operand sorted_channels(Operand maps);

/// Throws `InputError` if `maps` hold padding, for what compares one sample with another.
void require_one_size(const Operand& maps);

/// Two maps of one shape as matrices with a row a sample, their columns in the same order. Maps
/// that both have their channels last are not copied.
std::pair<at::Tensor, at::Tensor> sample_rows(const at::Tensor& a, const at::Tensor& b);

}  // namespace lockstep
