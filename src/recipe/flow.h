#pragma once

#include <set>
#include <string>
#include <vector>

#include "loader/dataset.h"
#include "recipe/recipe.h"

namespace lockstep {

/// Follows the keys of the state through every distinct combination of conditions, in training and
/// in validation, and through the metrics, samples and tasks. Nothing is run. Throws one
/// `InputError` that lists each key that is read where nothing has made it, and each overwritten
/// data key.
///
/// Returns the first step of each combination. What starts only after `run.steps` is followed too,
/// since a run can be extended. It also gives each plateau schedule its metric's direction.
std::vector<StepInfo> check_data_flow(const Recipe& recipe,
                                      const std::vector<std::string>& data_keys, bool validates);

/// Does the same for the phases and the metrics of just one validation, which follows `step`.
void check_validation_flow(const Recipe& recipe, const std::vector<std::string>& data_keys,
                           int64_t step);

/// Tells each phase's schedule the run's shape; throws `InputError` if one cannot serve it.
void fit_schedules(const Recipe& recipe, std::optional<int64_t> epoch_items);

/// Runs the cheap checks that `train` begins with: `check_data_flow` on the stores' keys, and what
/// else the recipe asks of its data. It also calls `fit_schedules`.
std::vector<StepInfo> check_recipe_on_data(const Recipe& recipe, const Dataset& data);

/// Lists the keys that the phases after number `phase` read at the step `when`.
std::set<std::string> keys_read_after(const Recipe& recipe, size_t phase, StepInfo when);

/// Lists the keys that a task's inputs give.
std::vector<std::string> task_input_keys(const TaskSpec& task);

}  // namespace lockstep
