#pragma once

// Two feature maps have the same distribution if they are equal once each channel is sorted (Zhang
// and others, "Exact Feature Distribution Matching", 2022).

#include "pipeline/losses/operands.h"

namespace lockstep {

/// Sorts the true part of each channel of each sample of `maps` [B, C, ...]. Padding becomes 0.
at::Tensor sort_true_channels(const at::Tensor& maps, const Padding& padding);

/// Throws `InputError` if `maps` hold padding, since their samples cannot then be compared.
void require_one_size(const Operand& maps);

/// Flattens two maps of one shape to a row for each sample, with columns in the same order. Maps
/// that both have their channels last are not copied.
std::pair<at::Tensor, at::Tensor> sample_rows(const at::Tensor& a, const at::Tensor& b);

}  // namespace lockstep
