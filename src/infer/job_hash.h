#pragma once

#include <map>
#include <optional>
#include <string>

#include "engine/networks.h"
#include "infer/infer.h"
#include "infer/task_inputs.h"
#include "run/checkpoints.h"

namespace lockstep {

/// Hashes what decides a task's results, apart from its inputs: the weights as they were loaded,
/// the models' and the user's code, the task, the preparation of inputs, the precision and the
/// seed. The ranks, the threads and the device are left out, so a job can go on with others.
uint64_t hash_of_job(const InferRequest& request, const std::optional<Checkpoint>& checkpoint,
                     const Recipe& recipe, const std::string& task,
                     const std::map<std::string, InputPreparation>& inputs,
                     const Networks& networks);

}  // namespace lockstep
