#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/tensor/python.h"
#include "recipe/recipe.h"
#include "run/folder.h"

namespace lockstep {

/// Makes a recipe's code importable for as long as it lives, and keeps the record of that code. It
/// does nothing for a recipe that names none, and nothing here is collective. Its other half is
/// python/lockstep/bridge/session.py.
class PythonSession {
 public:
  /// A file that is gone since `start` is taken from the checkpoint's copy. So is one that has
  /// changed, unless `take_new_code`.
  PythonSession(const Recipe& recipe, const std::optional<Checkpoint>& start, bool take_new_code);

  /// Imports the user's own files, which may download things, and makes the classes of injectors
  /// and losses. The constructor imports only installed packages.
  void load() const;
  /// After `load`, these sentences say how the code and the packages differ from the checkpoint's.
  std::vector<std::string> changes() const;
  /// Gives the folder the code that has been loaded, and the versions of the packages in use.
  void keep_in(RunFolder& folder) const;

 private:
  std::optional<python::Object> session_;
};

/// Whether the recipe of a file, a run or a checkpoint names Python that this process lacks. It
/// says nothing, and returns false for one that is wrong.
bool needs_python(const fs::path& source, const std::vector<std::string>& overrides);

}  // namespace lockstep
