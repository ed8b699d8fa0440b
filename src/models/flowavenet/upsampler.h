#pragma once

#include <array>
#include <vector>

#include "nn/module.h"

namespace lockstep::flowavenet {

/// The upsampled mel spectrogram: its lower and upper bands, each [batch, samples, bands / 2].
///
/// Note [condition layout]. The paper squeezes and swaps the condition along with the audio. Here
/// it never moves. A swap only changes which half the next coupling reads. And after n squeezes, a
/// time step's channels are 2^n consecutive rows of a half, in another order than the paper's:
/// `squeezed_order` gives it, and the weights are permuted to match.
using Condition = std::array<at::Tensor, 2>;

/// For each column of `halves` squeezed halves side by side, the paper's channel (int32).
at::Tensor squeezed_order(int64_t bands, int64_t squeezes, int64_t halves, at::Device device);

/// Stretches a spectrogram in time: for each factor, a weight-normalised transposed convolution
/// over 3 bands and 2 frames, and a leaky ReLU.
class Upsampler {
 public:
  Upsampler(const Scope& scope, const std::vector<int64_t>& factors);

  /// `mel` is [batch, bands, frames], with an even number of bands.
  Condition forward(const at::Tensor& mel) const;

 private:
  struct Stage {
    const DerivedWeight* weight;
    at::Tensor bias;
  };
  std::vector<Stage> stages_;
};

}  // namespace lockstep::flowavenet
