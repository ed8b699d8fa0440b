#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "signal/constant_tensor.h"

namespace lockstep {

/// The framing says how L samples are padded, for an FFT of N points and a hop of h.
enum class Framing : uint8_t {
  kCenter,  ///< N/2 on each side gives 1 + L/h frames, with frame t centred on sample t·h.
  kSame,    ///< (N-h)/2 on each side gives L/h frames, with frame t centred on hop t.
  kValid,   ///< No padding gives 1 + (L-N)/h frames.
};

struct StftSettings {
  int64_t fft_size = 1024;
  int64_t hop = 256;
  int64_t window = 1024;  ///< The length of the periodic Hann window; at most `fft_size`.
  Framing framing = Framing::kCenter;
  bool reflect = true;      ///< Pads with the mirrored signal, not with zeros.
  bool normalized = false;  ///< Scales the window to unit energy.
};

/// The short-time Fourier transform of audio [..., L], on its device, differentiable, and in
/// float32 even under autocast (float64 stays float64). Results are [..., fft_size/2 + 1, frames].
/// Audio that is too short throws `InputError`. Make it once; any thread may use it.
class Stft {
 public:
  Stft() = default;
  explicit Stft(const StftSettings& settings);

  /// Returns |X|², in the lowest `bins` bins only if that is positive.
  at::Tensor power(const at::Tensor& audio, int64_t bins = 0) const;
  /// Returns |X|, never below 1e-15, so that silence has a finite gradient and logarithm.
  at::Tensor magnitude(const at::Tensor& audio, int64_t bins = 0) const;

  /// Returns the fewest samples that the transform accepts.
  int64_t shortest() const;

 private:
  at::Tensor padded(const at::Tensor& audio) const;

  StftSettings settings_;
  int64_t left_ = 0;
  int64_t right_ = 0;
  ConstantTensor window_;
};

}  // namespace lockstep
