#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/file_architecture.h"
#include "recipe/changes.h"
#include "recipe/recipe.h"
#include "run/folder.h"

namespace lockstep {

/// Points each network whose model file is gone at the copy in the run that its `weights` name, if
/// there is one. Returns a sentence for each.
std::vector<std::string> replace_lost_models(const Recipe& recipe);

/// Chooses the file that each network of a run is built from. It is not collective.
///
/// A run goes on with its own copy of a model when the user's file is gone, and also when that file
/// was written over, unless `accept_changes`: a requeued job must outlive work on the next
/// experiment. Naming another file with other contents is a change of the recipe.
class ModelFiles {
 public:
  /// Points the recipe's architectures at the files chosen. `start` is what the run goes on from.
  ModelFiles(const Recipe& recipe, const fs::path& run, const std::optional<Checkpoint>& start,
             bool accept_changes);

  /// The notes tell the user where a copy is used, and why.
  const std::vector<std::string>& notes() const { return notes_; }
  /// Lists the chosen files whose contents are not those of the checkpoint's copies.
  std::vector<RecipeChange> changes_since(const Checkpoint& checkpoint) const;
  /// Gives the files to the folder to copy, and has the resolved recipe `tree` name the copies.
  void keep_in(RunFolder& folder, Node& tree) const;

 private:
  struct Chosen {
    ModelFile file;
    uint64_t checksum = 0;
  };
  std::map<std::string, Chosen> chosen_;  // Each network's file.
  std::vector<std::string> notes_;
};

}  // namespace lockstep
