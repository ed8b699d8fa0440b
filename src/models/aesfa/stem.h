#pragma once

#include "models/aesfa/octave.h"

namespace lockstep::aesfa {

/// An encoder's 7x7 convolution and its first octave convolution, of stride 2.
///
/// Nothing lies between the two, so away from the reflected border they are one linear map from
/// 12x12 pixels to 2x2 of the high band and one of the low. With each 4x4 square of the picture as
/// 48 channels, that is a 3x3 convolution. It needs a third of the arithmetic, and never makes the
/// first layer's output, which would be by far the largest map. Only the CPU takes this way.
class Stem {
 public:
  Stem(const Scope& encoder, int64_t channels, OctaveWidths out);
  /// The sides of `pictures` are multiples of 8.
  Octaves operator()(const at::Tensor& pictures) const;

 private:
  /// Applies the merged layers without activation. The first row and column come out wrong.
  Octaves merged(const at::Tensor& pictures) const;
  /// Applies the layers in turn to a strip along `dim`, to get the first row or column right.
  Octaves edge(const at::Tensor& pictures, int64_t dim) const;

  WeightAndBias wide_;
  FirstOctaveConv first_;
};

}  // namespace lockstep::aesfa
