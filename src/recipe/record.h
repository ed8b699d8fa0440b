#pragma once

#include <string>

#include "recipe/recipe.h"
#include "run/checkpoints.h"

/// What a checkpoint says of the data and the weights that its run validated. For a checkpoint of
/// the first release, which has no such record, these find out what can still be known.
namespace lockstep {

/// Returns each data table's record. Where the checkpoint has none, a table is known only while its
/// store has the contents that the run trained on, and is otherwise left out.
TableRecords recorded_tables(const Checkpoint& checkpoint);

/// The data tables that weights were trained on.
struct TrainedTables {
  DataTables options;
  TableRecords records;
};

/// Reads the tables of the run or export that `weights` names. There are none for any other file,
/// nor for a source that cannot be opened, which loading the weights reports.
TrainedTables trained_tables(const WeightsSpec& weights);

/// Whether the weights that were validated, and so are delivered, are the network's average.
bool delivers_average(const Checkpoint& checkpoint, const std::string& network);

/// Finds the safetensors that `weights` name for the network called `name`. For a run they are
/// the weights that it delivers, unless `spec` chooses.
fs::path weights_path(const std::string& name, const WeightsSpec& spec, Verify verify);

}  // namespace lockstep
