#pragma once

#include <string>
#include <vector>

#include "config/options.h"

namespace lockstep {

/// Layer-wise decay of the learning rate (Clark et al., "ELECTRA", 2020), for fine-tuning.
struct LayerDecay {
  double factor = 1;
  std::vector<std::vector<std::string>> layers;

  void declare(Options& options);
  void validate() const;

  /// Returns what each parameter's rate is multiplied by. A pattern that matches none of `names` is
  /// an `InputError`.
  std::vector<double> factors(const std::vector<std::string>& names) const;
};

}  // namespace lockstep
