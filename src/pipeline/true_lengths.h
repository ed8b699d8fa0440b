#pragma once

#include <string>
#include <vector>

#include "config/options.h"
#include "pipeline/state.h"

namespace lockstep {

/// The option that says where each sequence of a key ends and its padding starts.
struct TrueLengths {
  std::string key;

  std::vector<std::string> added_to(std::vector<std::string> keys) const;
  /// Returns the true lengths of `sequences` [B, ...] along its positive `dim`, as int64 [B], on
  /// the CPU if the host knows them. They come from `key`, from SEQUENCES_length or from its
  /// padding.
  at::Tensor along(const State& state, const std::string& sequences, int64_t dim) const;
};

/// The options `lengths` and `class_dim`, which say how to read a recogniser's scores.
class FrameScores {
 public:
  void declare(Options& options);
  std::vector<std::string> added_to(std::vector<std::string> keys) const {
    return lengths_.added_to(std::move(keys));
  }

  /// Returns the key's scores as [B, frames, classes]. Throws `InputError` for another rank.
  at::Tensor scores(const State& state, const std::string& key) const;
  /// Returns each sample's true frames, as `TrueLengths::along` does.
  at::Tensor frames(const State& state, const std::string& key) const;

 private:
  TrueLengths lengths_;
  int64_t class_dim_ = 2;
};

/// Writes `lengths`, which are int64 [B], as KEY_length on the device of `key`.
void set_length_key(State& state, const std::string& key, const at::Tensor& lengths);

}  // namespace lockstep
