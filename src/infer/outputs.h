#pragma once

#include <string>
#include <vector>

#include "pipeline/state.h"
#include "recipe/recipe.h"

namespace lockstep {

/// A key of the state, with its samples along dimension 0, ready to be written.
struct Shown {
  at::Tensor tensor;
  std::optional<int64_t> sample_rate;
  std::vector<std::string> texts;  ///< The kind "text" has these in place of a tensor.
};

/// Takes what `spec` names from the state. `name` is the name of the spec's table.
Shown show_key(const Recipe& recipe, const std::string& name, const OutputSpec& spec,
               const State& state);

/// Returns the extension of a file of `spec.kind`.
std::string ending_of(const OutputSpec& spec);

/// Returns one sample of audio, [1, C, T] or [1, T], as float32 [C, T] on the CPU. Another shape,
/// or an unknown rate, is an `InputError`.
at::Tensor audio_of(const Shown& shown);

/// Returns int64 [B, H, W] from class numbers, [B, H, W] or [B, 1, H, W], or from the logits
/// [B, C, H, W]. One logit a pixel gives class 1 where it is positive.
at::Tensor class_numbers_of(const at::Tensor& tensor);

/// Encodes one file of `spec.kind`: a grid or a stack of all the samples, or the one sample as it
/// is. Audio takes one sample, and `batched` masks are drawn in colours. A shape that does not fit
/// is an `InputError`.
std::string encode_output(const OutputSpec& spec, const Shown& shown, int64_t columns = 0,
                          bool batched = false);

}  // namespace lockstep
