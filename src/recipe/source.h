#pragma once

#include <string>
#include <vector>

#include "config/node.h"
#include "core/files.h"

namespace lockstep {

/// The folder of the recipes that ship with this program.
fs::path shipped_recipes_folder();
std::vector<std::string> shipped_recipe_names();

/// Loads a recipe's untyped tree: the file (or shipped recipe) over those that it `extends`,
/// then each `--set` in turn, then each `use` replaced by its [shared] table. Throws `InputError`.
Node load_recipe_tree(const fs::path& recipe, const std::vector<std::string>& overrides);
/// Does the same for a recipe that is already parsed.
Node complete_recipe_tree(Node tree, const std::vector<std::string>& overrides);

}  // namespace lockstep
