#include "train/export.h"

#include "core/log.h"
#include "core/tensor/safetensors.h"
#include "train/recipe/recipe.h"
#include "train/run/checkpoints.h"

namespace lockstep {
namespace {

// With the defaults written out, for a reader that does not have lockstep's, and with no paths.
std::string spelled_out(Node table) {
  for (const char* key : {"store", "validation", "exclude", "weights"}) table.erase(key);
  for (auto& entry : *table.as<Node::Table>()) entry.value.is_default = false;
  return table.text();
}

std::map<std::string, std::string> feature_settings(const Recipe& recipe) {
  std::map<std::string, std::string> settings;
  for (const auto& [key, table] : recipe.data)
    settings["data." + key] = spelled_out(*recipe.tree.find("data")->find(key));
  const auto part = [](const Node& table, const char* key, size_t index) -> const Node& {
    const Node& list = *table.find(key);
    return list.as<Node::Array>() != nullptr ? list.as<Node::Array>()->at(index) : list;
  };
  for (size_t p = 0; p < recipe.phases.size(); ++p) {
    const PhaseSpec& phase = recipe.phases[p];
    for (size_t i = 0; i < phase.injectors.size(); ++i) {
      if (!phase.injectors[i].injector->sample_rate()) continue;
      settings["features." + phase.injectors[i].name] =
          spelled_out(part(part(recipe.tree, "phases", p), "injectors", i));
    }
  }
  if (const auto rate = recipe.sample_rate()) settings["sample_rate"] = std::to_string(*rate);
  return settings;
}

}  // namespace

void export_network(const fs::path& run, const std::string& network, bool ema,
                    const fs::path& out) {
  const Checkpoint checkpoint = find_checkpoint(run);
  const std::string name = checkpoint.choose_network(network);
  const SafetensorsFile source(checkpoint.weights_file(name, ema));
  const Recipe recipe = load_recipe(checkpoint.recipe_file());
  std::map<std::string, std::string> metadata = feature_settings(recipe);
  metadata["format"] = "pt";
  metadata["network"] = spelled_out(*recipe.tree.find("networks")->find(name));
  metadata["step"] = std::to_string(checkpoint.progress.step);
  metadata["weights"] = ema ? "ema" : "raw";

  NamedTensors tensors;
  for (const auto& [key, entry] : source.header().tensors)
    tensors.push_back({key, source.read(key)});
  const fs::path folder = fs::absolute(out).parent_path();
  make_folder(folder);
  if (fs::equivalent(folder, checkpoint.folder))
    fail_input("--out must not be inside the checkpoint");
  write_safetensors(out, std::move(tensors), metadata);
  log::info("Wrote the {} weights of '{}' after step {} to {}", ema ? "averaged" : "raw", name,
            checkpoint.progress.step, out.string());
}

}  // namespace lockstep
