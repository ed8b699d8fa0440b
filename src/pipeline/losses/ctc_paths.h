#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

/// The operands of connectionist temporal classification (Graves et al., 2006).
struct CtcBatch {
  at::Tensor log_probabilities;  ///< Floats [B, T, classes], finite in the padding too.
  at::Tensor frames;             ///< The true frames, as int64 [B].
  at::Tensor labels;             ///< int64 [B, L]. Each is a class, and only padding is the blank.
  at::Tensor lengths;            ///< The true labels, as int64 [B].
  int64_t blank = 0;
};

/// Returns each sample's negative log-likelihood as [B]. It is 0, with no gradient, where the
/// labels do not fit the frames. All four tensors are on one device.
///
/// ATen's CUDA operator makes the host wait, and adds its gradient in no fixed order. This does
/// neither, at the price of four small operators for each frame. It has no second derivative.
at::Tensor ctc_without_waiting(const CtcBatch& batch);

}  // namespace lockstep
