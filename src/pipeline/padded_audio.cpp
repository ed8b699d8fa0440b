#include "pipeline/padded_audio.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "pipeline/injectors/common.h"

namespace lockstep {

PaddedFrames::PaddedFrames(const StftSettings& settings, const at::Tensor& audio,
                           const Padding& padding)
    : padding_(padding) {
  if (padding.empty()) return;
  int64_t margins = 0;
  if (settings.framing == Framing::kCenter) margins = settings.fft_size;
  if (settings.framing == Framing::kSame)
    margins = std::max<int64_t>(settings.fft_size - settings.hop, 0);
  if (settings.reflect) mirrored_ = margins - (margins / 2);

  const int64_t extra = margins - settings.fft_size + settings.hop;
  const int64_t last = audio.dim() - 1;
  frames_ = std::max<int64_t>((audio.size(last) + extra) / settings.hop, 1);
  for (const auto& [dim, lengths] : padding.lengths()) {
    if (dim == last) {
      result_padding_.set(last + 1, (lengths + extra).div(settings.hop, "floor"), frames_);
    } else {
      result_padding_.set(dim, lengths, audio.size(dim));
    }
  }
}

// Each clip is followed by what the transform would put after its end, and then by silence.
at::Tensor PaddedFrames::continued(const at::Tensor& audio) const {
  at::Tensor silenced = padding_.fill(audio);
  if (mirrored_ == 0) return silenced;
  const int64_t last = audio.dim() - 1;
  const at::Tensor ends = to_device_of(padding_.lengths_along(audio, last), audio).unsqueeze(1) - 1;
  const at::Tensor past = at::arange(audio.size(last) + mirrored_, ends.options()) - ends;
  return gather_per_sample(silenced, last, (ends - past.abs()).clamp_min(0))
      .masked_fill(along_dim(past > mirrored_, audio, last), 0);
}

}  // namespace lockstep
