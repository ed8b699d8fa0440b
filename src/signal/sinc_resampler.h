#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "signal/constant_tensor.h"

namespace lockstep {

/// Changes the rate of audio [..., L] as torchaudio does by default: a Hann-windowed sinc with six
/// zero crossings, cut off at 0.99 of the lower Nyquist frequency, and zeros beyond the ends.
/// It works on the audio's device, is differentiable, and gives float32 (float64 for float64).
/// Make it once; any thread may use it.
class SincResampler {
 public:
  static constexpr int64_t kHighestRate = 1'000'000;

  SincResampler() = default;
  /// Both rates are from 1 to `kHighestRate`.
  SincResampler(int64_t from_hertz, int64_t to_hertz);

  /// Equal rates give back `audio` itself.
  at::Tensor operator()(const at::Tensor& audio) const;
  /// Returns how many samples `length` become, rounded up. A tensor of lengths must be int64.
  int64_t length(int64_t length) const { return ((length * out_ + in_) - 1) / in_; }
  at::Tensor length(const at::Tensor& lengths) const;

 private:
  // The rates in lowest terms: every `in_` samples give `out_`, each through a filter of its own.
  int64_t in_ = 1;
  int64_t out_ = 1;
  int64_t reach_ = 0;   ///< A filter has twice this many taps.
  bool dense_ = false;  ///< The filters are laid out over a whole cycle, for one matrix product.
  ConstantTensor filters_;
};

}  // namespace lockstep
