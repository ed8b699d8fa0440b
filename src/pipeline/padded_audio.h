#pragma once

#include "pipeline/padding.h"
#include "signal/stft.h"

namespace lockstep {

/// Gives each clip of a padded batch the frames that it would have alone.
class PaddedFrames {
 public:
  /// `audio` is [B, ..., L], `padding` is its padding, and `settings` are the transform's.
  PaddedFrames(const StftSettings& settings, const at::Tensor& audio, const Padding& padding);

  /// Applies a transform from [B, ..., L] to [B, ..., bins, frames] to audio of that shape.
  template <class Transform>
  at::Tensor operator()(const at::Tensor& audio, const Transform& transform) const {
    if (padding_.empty()) return transform(audio);
    return transform(continued(audio)).narrow(-1, 0, frames_);
  }
  /// Returns the padding of the transform's results.
  const Padding& result_padding() const { return result_padding_; }

 private:
  at::Tensor continued(const at::Tensor& audio) const;

  Padding padding_;
  Padding result_padding_;
  int64_t mirrored_ = 0;  // The samples that the transform mirrors after a clip's end.
  int64_t frames_ = 0;
};

}  // namespace lockstep
