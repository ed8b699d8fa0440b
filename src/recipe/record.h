#pragma once

#include <optional>
#include <string>

#include "recipe/recipe.h"
#include "run/checkpoints.h"

/// What a checkpoint says of the data and the weights that its run validated. For a checkpoint of
/// the first release, which has no such record, these find out what can still be known.
namespace lockstep {

/// Of the data tables. Without a record, a table is known only while its store has the contents
/// that the run trained on, and is otherwise left out.
TableRecords recorded_tables(const Checkpoint& checkpoint);

/// Whether the weights that were validated, and so are delivered, are the network's average.
bool delivers_average(const Checkpoint& checkpoint, const std::string& network);

/// The safetensors that a recipe's `weights` name for the network called `name`. Of a run they are
/// the weights that it delivers, unless `spec` chooses.
fs::path weights_path(const std::string& name, const WeightsSpec& spec, Verify verify);

}  // namespace lockstep
