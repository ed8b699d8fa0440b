#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/runner.h"

namespace lockstep {

/// What a forward pass through each kind of step showed.
struct DryRun {
  /// Each injector's outputs, described as it first made them.
  std::map<const InjectorSpec*, std::vector<std::string>> outputs;
  /// The most memory that one phase's forward pass took.
  int64_t activation_bytes = 0;
};

/// Runs one micro-batch through the phases of each kind of step, on the CPU, and updates nothing.
/// Throws an `InputError` for a wrong shape, and for a phase whose losses never reach what it
/// trains.
DryRun dry_run(const Recipe& recipe, Networks& networks, const Runner& runner,
               const std::vector<StepInfo>& step_kinds, const MicroBatch& batch);

}  // namespace lockstep
