#include "recipe/model_files.h"

#include "core/checksum.h"
#include "core/file_system.h"

namespace lockstep {
namespace {

bool model_exists(const fs::path& file) {
  return type_of_path(file) == fs::file_type::regular;
}

// Returns the checkpoint's copy of a network's model, and where it was copied from.
std::optional<ModelFile> model_in(const Checkpoint& checkpoint, const std::string& network) {
  if (!checkpoint.has(model_file_name(network))) return std::nullopt;
  return *model_file_of(*load_recipe(checkpoint.recipe_file()).networks.at(network).architecture);
}

std::optional<ModelFile> model_of_weights(const std::string& name, const NetworkSpec& spec) {
  if (!spec.loads_weights() || !weights_name_a_run(spec.weights->from)) return std::nullopt;
  const Checkpoint checkpoint = find_checkpoint(spec.weights->from, Verify::kManifest);
  return model_in(checkpoint, checkpoint.choose_network(spec.weights->network, name));
}

std::string use_copy(const std::string& network, ModelFile& file, const ModelFile& copy) {
  std::string note = fmt::format("networks.{}: there is no file {}, so the copy {} serves", network,
                                 file.path.string(), copy.path.string());
  file = copy;
  return note;
}

}  // namespace

std::vector<std::string> replace_lost_models(const Recipe& recipe) {
  std::vector<std::string> notes;
  for (const auto& [name, spec] : recipe.networks) {
    ModelFile* file = model_file_of(*spec.architecture);
    if (file == nullptr || model_exists(file->path)) continue;
    if (const auto copy = model_of_weights(name, spec))
      notes.push_back(use_copy(name, *file, *copy));
  }
  return notes;
}

ModelFiles::ModelFiles(const Recipe& recipe, const fs::path& run,
                       const std::optional<Checkpoint>& start, bool accept_changes) {
  for (const auto& [name, spec] : recipe.networks) {
    ModelFile* file = model_file_of(*spec.architecture);
    if (file == nullptr) continue;
    std::optional<ModelFile> copy = start ? model_in(*start, name) : std::nullopt;
    if (!model_exists(file->path)) {
      if (!copy) copy = model_of_weights(name, spec);
      // A run that ended before its first checkpoint has only this one.
      if (const fs::path own = run / model_file_name(name); !copy && model_exists(own))
        copy = ModelFile{own, file->path};
      if (!copy) continue;  // Building the network says how to make the file.
      notes_.push_back(use_copy(name, *file, *copy));
    }
    uint64_t sum = checksum_of_file(file->path);
    if (start && copy && !accept_changes && file->path == copy->copied_from) {
      if (const uint64_t kept = start->files.at(model_file_name(name)).checksum; sum != kept) {
        notes_.push_back(fmt::format(
            "networks.{}: {} has changed since the run copied it, and the run goes on with its "
            "copy; add --accept-changes to take the new code, with the run's weights",
            name, file->path.string()));
        *file = *copy;
        sum = kept;
      }
    }
    chosen_[name] = {*file, sum};
  }
}

std::vector<RecipeChange> ModelFiles::changes_since(const Checkpoint& checkpoint) const {
  std::vector<RecipeChange> changes;
  for (const auto& [name, chosen] : chosen_) {
    const auto kept = checkpoint.files.find(model_file_name(name));
    if (kept == checkpoint.files.end() || kept->second.checksum == chosen.checksum) continue;
    changes.push_back({fmt::format("the checksum of networks.{}.file", name),
                       to_hex(kept->second.checksum),
                       fmt::format("{} ({})", to_hex(chosen.checksum), chosen.file.path.string())});
  }
  return changes;
}

void ModelFiles::keep_in(RunFolder& folder, Node& tree) const {
  for (const auto& [name, chosen] : chosen_) {
    const ModelFile& file = chosen.file;
    std::string bytes = read_file(file.path);
    if (checksum(bytes.data(), bytes.size()) != chosen.checksum)
      fail("{} changed while the run was starting; start it again", file.path.string());
    folder.keep_file(model_file_name(name), std::move(bytes));

    const bool is_copy = !file.copied_from.empty() &&
                         file.path.filename().string().starts_with("model.") &&
                         fs::exists(file.path.parent_path() / "recipe.toml");
    Node& table = *tree.find("networks")->find(name);
    // The path is relative, so that the folder, or one of its checkpoints, may move.
    table.set("file", Node(model_file_name(name)));
    table.set("copied_from", Node((is_copy ? file.copied_from : file.path).string()));
  }
}

}  // namespace lockstep
