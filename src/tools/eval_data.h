#pragma once

#include <optional>
#include <string>
#include <vector>

#include "loader/dataset.h"
#include "recipe/recipe.h"
#include "run/checkpoints.h"

namespace lockstep {

/// Rewrites `recipe.data` so that its validation items are those to evaluate, numbered and prepared
/// as the weights were trained. `given` are the words of --data. Returns the tables whose items are
/// counted. Throws `InputError`.
std::vector<std::string> choose_eval_data(Recipe& recipe,
                                          const std::optional<Checkpoint>& checkpoint,
                                          const std::vector<std::string>& given);

/// Warns where the opened data is not what the user may take it for.
void warn_of_other_data(const Checkpoint& checkpoint, const Recipe& recipe, const Dataset& data);

}  // namespace lockstep
