#pragma once

#include <optional>

#include "recipe/recipe.h"
#include "run/checkpoints.h"

namespace lockstep {

/// Has the inputs of pretrained networks prepared as they were in training. A data table that feeds
/// a network whose `weights` name a run or an export, or is paired with such a table, and that
/// states none of `peak`, `scale` and `normalize`, takes those of the table that the weights were
/// trained on.
///
/// `recipe.tree` gets the values too, so that the run records them. For a network that the
/// checkpoint `start` holds, they come from that checkpoint, since the source may be gone. Throws
/// an `InputError` where more than one preparation would make sense. It is not collective.
void inherit_preparation(Recipe& recipe, const std::optional<Checkpoint>& start = std::nullopt);

}  // namespace lockstep
