#pragma once

#include <map>
#include <optional>
#include <string>

#include "loader/files.h"
#include "loader/table_record.h"
#include "recipe/recipe.h"

namespace lockstep {

/// How the files of one input of a task become tensors: `load_file`, and then a transform.
struct InputPreparation {
  StoreKind kind = StoreKind::kArray;
  DataOptions options;
  std::optional<int64_t> sample_rate;
  std::optional<PictureCrop> crop;
  std::string table;  ///< The data table that `options` come from, if any.
  int64_t channels = 1;
};

/// Readies a recipe for inference, and returns the records of the runs and exports that its
/// `weights` name, or else of its stores. A recipe with no data tables gets those that the weights
/// were trained on.
TableRecords adopt_trained_tables(Recipe& recipe);

/// Prepares each input, by its key, as validation prepares the samples of its data table. Throws an
/// `InputError` for an input that names no table although one of its kind would change it.
std::map<std::string, InputPreparation> prepare_inputs(const Recipe& recipe, const TaskSpec& task,
                                                       const TableRecords& records);

}  // namespace lockstep
