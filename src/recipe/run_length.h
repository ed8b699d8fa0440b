#pragma once

#include <optional>
#include <string>

#include "recipe/recipe.h"
#include "run/checkpoints.h"

/// When a run ends: `run.steps`, `run.epochs` and `run.early_stop`. Nothing here is collective.
namespace lockstep {

class Dataset;

/// Turns `run.epochs` into `run.steps`, and records an epoch's items in the recipe's tree, so that
/// the run's recipe gives its length with no store. Throws an `InputError` if the data cannot serve
/// `epochs` or `early_stop`. Without `data`, the run is taken to be as long as any schedule needs.
void settle_run_length(Recipe& recipe, const Dataset* data);

/// Reads the steps of a run from the tree of its recipe.toml, typed or not.
std::optional<int64_t> planned_steps(const Node& recipe);

/// Counts a validation whose metric had this value towards `early_stop`. `mode` is "min" or "max".
void count_validation(double value, const EarlyStopOptions& early_stop, const std::string& mode,
                      Progress& progress);

/// Whether the patience of a recipe, given as its tree, typed or not, has run out at `progress`.
bool has_stopped_early(const Node& recipe, const Progress& progress);

}  // namespace lockstep
