#pragma once

// Octave convolutions (Chen and others, "Drop an Octave", 2019), under the keys that AesFA gives
// them. Borders are reflected and kernels odd. A wrong option throws `InputError`.

#include "nn/layers.h"

namespace lockstep::aesfa {

/// Feature maps in two bands; `low` has half the height and half the width of `high`.
struct Octaves {
  at::Tensor high;
  at::Tensor low;
};

/// How many channels each band has.
struct OctaveWidths {
  int64_t high;
  int64_t low;

  /// `high` gets floor(channels * (1 - alpha)) and `low` the rest; neither may be empty.
  static OctaveWidths split(int64_t channels, double alpha);
};

struct OctaveStyle {
  int64_t kernel = 3;
  int64_t stride = 1;
  double slope = 1;  ///< The slope of a final leaky ReLU: 1 is none.
};

/// Throws `InputError` unless `kernel` is positive and odd.
void require_odd_kernel(int64_t kernel);

/// Convolves plain maps into two bands.
class FirstOctaveConv {
 public:
  FirstOctaveConv(const Scope& scope, int64_t in, OctaveWidths out, const OctaveStyle& style);
  Octaves operator()(const at::Tensor& x) const;
  const Octaves& weights() const { return weights_; }

 private:
  OctaveStyle style_;
  Octaves weights_;
};

/// Each band of the output sees both of the input.
class OctaveConv {
 public:
  OctaveConv(const Scope& scope, OctaveWidths in, OctaveWidths out, const OctaveStyle& style);
  Octaves operator()(const Octaves& x) const;

 private:
  OctaveStyle style_;
  Octaves from_high_;  // The weights, by the band that they lead to.
  Octaves from_low_;
};

/// Convolves each channel with its own kernel; the bands exchange nothing.
class DepthwiseOctaveConv {
 public:
  DepthwiseOctaveConv(const Scope& scope, OctaveWidths widths, const OctaveStyle& style);
  Octaves operator()(const Octaves& x) const;

 private:
  OctaveStyle style_;
  Octaves weights_;
};

/// Convolves two bands into plain maps of the high band's size, at stride 1.
class LastOctaveConv {
 public:
  LastOctaveConv(const Scope& scope, OctaveWidths in, int64_t out, int64_t kernel);

  /// Returns what each band contributes, both at full size; their sum is the layer's output. A
  /// `projection` [n, out] is applied to both, by way of the weights, so that the wider maps are
  /// never made.
  std::pair<at::Tensor, at::Tensor> operator()(const Octaves& x,
                                               const at::Tensor& projection = {}) const;

 private:
  Octaves weights_;
};

/// Doubles the size of each band, then convolves it, with a bias; the bands exchange nothing.
class UpsamplingOctaveConv {
 public:
  UpsamplingOctaveConv(const Scope& scope, OctaveWidths in, OctaveWidths out, int64_t kernel);
  Octaves operator()(const Octaves& x) const;

 private:
  WeightAndBias high_;
  WeightAndBias low_;
};

}  // namespace lockstep::aesfa
