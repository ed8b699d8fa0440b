#pragma once

#include <optional>
#include <string>

#include "train/recipe/recipe.h"
#include "train/run/checkpoints.h"

/// What a checkpoint says of the data and the weights that its run validated. For a checkpoint of
/// the first release, which has no such record, these find out what can still be known.
namespace lockstep {

/// Of the data tables. Without a record, a table is known only while its store has the contents
/// that the run trained on, and is otherwise left out.
TableRecords recorded_tables(const Checkpoint& checkpoint);

/// Whether the weights that were validated, and so are delivered, are the network's average.
bool delivers_average(const Checkpoint& checkpoint, const std::string& network);

}  // namespace lockstep
