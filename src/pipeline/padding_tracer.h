#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "pipeline/state.h"

namespace lockstep {

/// Finds the padding of what a network or an injector made from padded inputs.
///
/// A sample's true part of a result is as large as the result of that sample alone, without its
/// padding. Shapes do not tell a pooled embedding from a strided sequence, or how a stride rounds,
/// so the sample is run alone, once for each size. A result that is padded to the very size of its
/// inputs takes their padding, once one such run has shown that to be no accident. It is not
/// thread-safe.
class PaddingTracer {
 public:
  /// Makes the result again from other inputs, changing nothing. It throws `InputError` for sizes
  /// that it cannot take.
  using Run = std::function<Value(State inputs)>;

  /// `producer` identifies `run` in the cache of shapes, and `name` names the result in
  /// messages. Throws `InputError` if the result holds padding that is not at its samples' ends.
  Paddings trace(const std::string& producer, const std::string& name, const State& inputs,
                 const Value& result, const Run& run);

 private:
  using Shapes = std::vector<std::vector<int64_t>>;  // The shape of each tensor of a result.
  struct Job;

  bool agrees_by_chance(const Job& job, size_t result);
  void measure(const Job& job, const std::vector<size_t>& open, Paddings& paddings);
  const Shapes& shapes_of(const Job& job, const State& sample);
  std::optional<Shapes> shapes_alone(const Job& job, int64_t sample);

  std::map<std::string, Shapes> known_;
  std::map<std::string, std::string> refused_;  // The errors of the sizes that failed.
  std::set<std::string> keepers_;  // The results that were seen to follow their input's size.
};

}  // namespace lockstep
