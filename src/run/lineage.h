#pragma once

#include "run/checkpoints.h"
#include "run/metrics_file.h"

/// Compares what a command would start from with what the run's metrics.jsonl says of its past.
namespace lockstep {

/// Returns the fields by which a run's first event records the `--from` that began it.
MetricFields describe_origin(const fs::path& reference, const Checkpoint& checkpoint);

/// Throws an `InputError` unless `from` is the `--from` that began `run`, which has a checkpoint of
/// its own. A requeued job repeats that flag even when the checkpoint that it names is gone.
void check_began_from(const fs::path& run, const fs::path& from);

/// Throws an `InputError` if the run would start over although it once had checkpoints, and warns
/// if it has lost its newest ones. `has_from` says whether the command has a `--from`.
void check_for_lost_checkpoints(const fs::path& run, bool has_from);

}  // namespace lockstep
