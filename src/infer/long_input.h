#pragma once

#include <functional>
#include <span>
#include <vector>

#include "infer/blender.h"
#include "infer/task_files.h"
#include "infer/task_inputs.h"

namespace lockstep {

/// A prepared input whose windows can be read in any order.
struct LongInput {
  std::vector<int64_t> shape;  ///< The shape that the whole would have, [1, ...].
  int64_t sample_rate = 0;
  /// Returns a contiguous CPU tensor of the whole, narrowed by each of the cuts.
  std::function<at::Tensor(std::span<const Cut>)> read;
};

/// Takes an input that is in memory.
LongInput long_input_of(LoadedFile loaded);

/// Whether `spool_audio` can prepare such an input. What needs the whole sample in memory cannot.
bool can_spool(const InputPreparation& how);

/// Decodes and resamples audio once into a scratch file in `folder`, which also finds its peak. Its
/// windows then have the values that loading it whole would give, in memory that does not grow with
/// its length.
LongInput spool_audio(const TaskFile& file, const InputPreparation& how, const fs::path& folder);

}  // namespace lockstep
