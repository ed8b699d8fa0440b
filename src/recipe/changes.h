#pragma once

#include <string>
#include <vector>

#include "config/node.h"

namespace lockstep {

/// One value that differs between two recipes.
struct RecipeChange {
  std::string key;  ///< The dotted key, as --set takes it.
  std::string before;
  std::string after;
  OnResume rule = OnResume::kAccept;  ///< The rule is never `kInherit`.

  std::string describe() const;
};

/// Compares two trees that `Options` has resolved, so a default equals the same value written out.
std::vector<RecipeChange> recipe_changes(const Node& before, const Node& after);

}  // namespace lockstep
