#pragma once

#include <string>

#include "pipeline/state.h"
#include "recipe/recipe.h"

namespace lockstep {

/// A key of the state, with its samples along dimension 0, ready to be written.
struct Shown {
  at::Tensor tensor;
  std::optional<int64_t> sample_rate;
};

/// Takes what `spec` names from the state. `name` is the name of the spec's table.
Shown show_key(const Recipe& recipe, const std::string& name, const OutputSpec& spec,
               const State& state);

/// Returns the extension of a file of `spec.kind`.
std::string ending_of(const OutputSpec& spec);

/// Encodes one file of `spec.kind`: a grid or a stack of all the samples, or the one sample as it
/// is. Audio takes one sample. A shape that does not fit is an `InputError`.
std::string encode_output(const OutputSpec& spec, const Shown& shown, int64_t columns = 0,
                          bool batched = false);

}  // namespace lockstep
