#pragma once

// The diffusion transformer of Peebles and Xie (2023), inside the preconditioning of Karras and
// others (2022), under the keys of DiffuMatch's prior.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/architecture.h"
#include "nn/denoising.h"

namespace lockstep {

/// Samples are [B, channels, H, W]. `sigma` and `c_noise` hold one value, or one a sample. `labels`
/// are int64 [B], where -1 or no labels at all stand for no class.
///
///   forward(x, sigma, labels)   the denoised sample D
///   raw(x, c_noise, labels)     the bare transformer F
///   sample_shape()              channels, H and W
///   noise_levels()              the table of levels that it knows; empty if it knows all
struct Dit final : Architecture {
  std::string size = "S";
  std::optional<int64_t> width;  ///< Like `depth` and `heads`, set by `validate` if absent.
  std::optional<int64_t> depth;
  std::optional<int64_t> heads;
  double mlp_ratio = 4;
  std::vector<int64_t> input_size = {28};
  int64_t channels = 1;
  int64_t patch = 2;
  int64_t classes = 0;
  double label_dropout = 0.1;
  Preconditioning preconditioning;

  void declare(Options& options) override;
  void validate() override;
  std::unique_ptr<Network> build(const Init& init) const override;
};

}  // namespace lockstep
