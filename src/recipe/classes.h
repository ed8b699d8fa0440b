#pragma once

#include <optional>

#include "recipe/recipe.h"
#include "run/checkpoints.h"

/// Gives each class the number that trained weights know it by, whatever its number in the store.
/// Both functions return the recipe's tables with the classes of labels and fields filled in where
/// that is needed, and with what else a `Dataset` must know of the run.
namespace lockstep {

/// Numbers the classes of a run that resumes from its own checkpoint.
DataTables tables_as_trained(const Recipe& recipe, const Checkpoint& checkpoint);

/// Numbers the classes of a new run as `from` does, and the runs and exports that its networks'
/// `weights` name. Throws an `InputError` where more than one numbering would make sense.
DataTables tables_for_new_run(const Recipe& recipe,
                              const std::optional<Checkpoint>& from = std::nullopt);

}  // namespace lockstep
