#pragma once

#include <map>
#include <string>
#include <vector>

#include "recipe/model_files.h"
#include "recipe/recipe.h"
#include "run/checkpoints.h"

namespace lockstep {

enum class Continuation : uint8_t {
  kResume,          ///< Only free options may differ.
  kAcceptChanges,   ///< Any option may differ but the refused ones.
  kFromAnotherRun,  ///< Anything may differ but a common network's architecture.
};

/// Compares the recipe, its stores' identities and its models with the checkpoint's. Returns the
/// changes that are taken and worth recording; those that may not be taken are one `InputError`.
/// With `tables`, it compares their classes and held-out items too.
std::vector<std::string> check_changes(const Checkpoint& checkpoint, const Recipe& recipe,
                                       const ModelFiles& models,
                                       const std::map<std::string, std::string>& stores,
                                       Continuation how, const TableRecords& tables = {});

/// Whether validation has other items than the checkpoint's had, so that their values do not
/// compare.
bool holds_out_other_items(const Checkpoint& checkpoint, const TableRecords& tables);

/// Lists the settings by which `run` keeps checkpoints that `recipe` omits, as --set takes them.
std::vector<std::string> retention_left_out(const Recipe& recipe, const fs::path& run);

}  // namespace lockstep
