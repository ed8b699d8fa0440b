#pragma once

#include <functional>
#include <map>
#include <string>

#include "engine/runner.h"

namespace lockstep {

/// The first `count` fixed samples, or as many as there are, as one micro-batch.
MicroBatch fixed_samples(const Dataset& data, int64_t count);

/// Runs what the [samples] tables need on the samples that `samples_of(count)` gives, and returns
/// each file's bytes by its path below samples/. Changes nothing, and is not collective.
std::map<fs::path, std::string> render_samples(
    const Recipe& recipe, const Runner& runner, int64_t steps_done,
    const std::function<MicroBatch(int64_t)>& samples_of);

}  // namespace lockstep
