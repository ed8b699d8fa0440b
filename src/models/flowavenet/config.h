#pragma once

#include <cstdint>
#include <vector>

#include "config/options.h"

namespace lockstep::flowavenet {

/// The defaults are the published model.
struct Config {
  int64_t blocks = 8;
  int64_t flows = 6;
  int64_t layers = 2;
  int64_t width = 256;
  int64_t split_every = 4;
  int64_t mel_bands = 80;
  bool affine = true;
  std::vector<int64_t> upsample = {16, 16};

  void declare(Options& options);
  void validate() const;

  /// The number of audio samples in one mel frame.
  int64_t hop() const;
  /// The audio's length must be a multiple of this.
  int64_t length_unit() const;
  bool splits_after(int64_t block) const;
};

}  // namespace lockstep::flowavenet
