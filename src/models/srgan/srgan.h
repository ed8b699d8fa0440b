#pragma once

// Super-resolution after Ledig et al. (2017), without batch norm as Lim et al. (2017) advise.

#include <memory>

#include "models/architecture.h"

namespace lockstep {

/// `forward`: [B, 3, H, W] in [0, 1] to [B, 3, scale * H, scale * W], not clamped. It starts as the
/// bicubic enlargement and learns what to add. Without autograd it works in overlapping tiles,
/// which changes the result by rounding only.
struct SrganGenerator final : Architecture {
  int64_t scale = 4;
  int64_t channels = 64;
  int64_t blocks = 16;
  int64_t doublings = 2;
  int64_t tile = 192;

  void declare(Options& options) override;
  void validate() override;
  std::unique_ptr<Network> build(const Init& init) const override;
};

/// `forward`: [B, 3, H, W] in [0, 1] to a score for each patch, [B, 1, h, w], where a side is
/// halved (rounding up) once a stage. `features`: the map after each stage, as separate results.
struct SrganDiscriminator final : Architecture {
  int64_t channels = 64;
  int64_t stages = 4;

  void declare(Options& options) override;
  std::unique_ptr<Network> build(const Init& init) const override;
};

}  // namespace lockstep
