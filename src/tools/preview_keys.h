#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/runner.h"

namespace lockstep {

/// What a key of the state was made from.
struct KeySource {
  std::string data_key;  ///< The loader's key.
  std::string sound;     ///< The last key on the way from there that was audio, if any was.
  /// Where defined, these are [1, C]. A value times `gain`, plus `offset`, is on the store's scale.
  at::Tensor gain;
  at::Tensor offset;

  /// Undoes the normalisation of `x`, which is float32 [B, C, ...], as far as that is known.
  at::Tensor restore(const at::Tensor& x) const;
};

/// A micro-batch's state just before the step's first call of a network.
struct PreparedBatch {
  State state;
  std::map<std::string, KeySource> sources;  ///< It has each key that was made from data.
  std::vector<std::string> used;             ///< Those of them that the rest of the step reads.
};

PreparedBatch prepare_for_networks(const Recipe& recipe, const Runner& runner,
                                   const MicroBatch& batch, const Pass& pass);

}  // namespace lockstep
