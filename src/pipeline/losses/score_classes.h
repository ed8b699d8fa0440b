#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

struct ClassScores {
  at::Tensor loss;
  at::Tensor accuracy;
};

/// Says whether `score_classes` applies. It beats ATen where the classes fill no SIMD register.
bool suits_score_classes(const at::Tensor& logits, const at::Tensor& labels);

/// Computes the mean cross-entropy and the accuracy of float32 `logits` [B, classes] in one CPU
/// pass. Each of the int64 `labels` [B] is a class or `ignored`. If all are ignored, both are 0.
ClassScores score_classes(const at::Tensor& logits, const at::Tensor& labels, int64_t ignored);

}  // namespace lockstep
