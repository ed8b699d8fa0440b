#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "core/files.h"
#include "tools/curve.h"

namespace lockstep {

/// Whether `inspect` should take `path` for a run, RUN@..., or a checkpoint.
bool is_run_or_checkpoint(const fs::path& path);

/// Returns what `lockstep inspect --json` says of a run folder, and fills `history`. `watch` sees
/// every line of its metrics.
nlohmann::ordered_json summary_of_run(const fs::path& run, bool verify, History& history,
                                      const std::function<void(const MetricLine&)>& watch = {});

/// Returns what `lockstep inspect` says of a run or a checkpoint, as text or JSON. With `verify`,
/// every checkpoint's files are read, and a damaged one is an `InputError`.
std::string summarize_run(const fs::path& path, bool json, bool verify, const TextStyle& style);

}  // namespace lockstep
