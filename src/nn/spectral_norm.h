#pragma once

#include "nn/module.h"

namespace lockstep {

/// A weight divided by its largest singular value (Miyato et al., 2018), with the keys and values
/// of `torch.nn.utils.spectral_norm`: the parameter `weight_orig`, and the buffers `weight_u` and
/// `weight_v`, which estimate the singular vectors.
///
/// It is not a `DerivedWeight`, since it depends on buffers that every call moves.
class SpectralNorm {
 public:
  /// `start` is [out, ...]. The vectors start from a rough estimate and not at random, so that the
  /// network is usable in eval mode before its first training step.
  SpectralNorm(const Scope& scope, const at::Tensor& start);

  /// The normalised weight, differentiable any number of times. In training mode it first moves
  /// the buffers by one power iteration, in place; graphs recorded earlier stay valid.
  at::Tensor operator()() const;

 private:
  const NativeNetwork* network_;
  at::Tensor weight_;
  at::Tensor u_;
  at::Tensor v_;
};

}  // namespace lockstep
