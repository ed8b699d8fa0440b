#include "signal/stft.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/error.h"
#include "core/tensor/full_precision.h"
#include "core/tensor/value.h"

namespace lockstep {

Stft::Stft(const StftSettings& settings) : settings_(settings) {
  const int64_t size = settings.fft_size;
  if (settings.hop < 1 || settings.window < 2 || settings.window > size) {
    fail_input(
        "an FFT of {} points needs a window of 2 to {} and a hop of 1 or more, not {} and {}", size,
        size, settings.window, settings.hop);
  }
  if (settings.framing == Framing::kCenter) {
    left_ = size / 2;
    right_ = size - left_;
  } else if (settings.framing == Framing::kSame) {
    const int64_t overlap = std::max<int64_t>(size - settings.hop, 0);
    left_ = overlap / 2;
    right_ = overlap - left_;
  }
  at::Tensor window = at::hann_window(settings.window, /*periodic=*/true, at::kDouble);
  if (settings.normalized) window /= window.norm();
  const int64_t spare = size - settings.window;
  window_ = ConstantTensor(at::constant_pad_nd(window, {spare / 2, spare - (spare / 2)}));
}

int64_t Stft::shortest() const {
  const int64_t one_frame = std::max<int64_t>(settings_.fft_size - left_ - right_, 1);
  return settings_.reflect ? std::max(one_frame, right_ + 1) : one_frame;
}

at::Tensor Stft::padded(const at::Tensor& audio) const {
  if (right_ == 0) return audio;
  if (!settings_.reflect) return at::constant_pad_nd(audio, {left_, right_});
  // reflection_pad1d is avoided, since its gradient on a GPU has no deterministic form.
  return at::cat({audio.narrow(-1, 1, left_).flip(-1), audio,
                  audio.narrow(-1, audio.size(-1) - 1 - right_, right_).flip(-1)},
                 -1);
}

at::Tensor Stft::power(const at::Tensor& audio, int64_t bins) const {
  if (audio.dim() == 0 || audio.numel() == 0 || audio.size(-1) < shortest()) {
    fail_input(
        "audio of shape {} is too short: an FFT of {} points needs at least {} samples; use a "
        "longer clip or crop, or pad it",
        format_shape(audio.sizes()), settings_.fft_size, shortest());
  }
  const FullPrecision no_autocast;
  const at::Tensor signal = padded(at_least_float32(audio));
  const at::Tensor frames = signal.unfold(-1, settings_.fft_size, settings_.hop);
  at::Tensor parts = at::view_as_real(at::fft_rfft(frames * window_.like(signal)));
  if (bins > 0) parts = parts.narrow(-2, 0, bins);
  const std::vector<at::Tensor> squares = parts.square().unbind(-1);
  return (squares[0] + squares[1]).transpose(-1, -2);
}

at::Tensor Stft::magnitude(const at::Tensor& audio, int64_t bins) const {
  return power(audio, bins).clamp_min(1e-30).sqrt_();
}

}  // namespace lockstep
