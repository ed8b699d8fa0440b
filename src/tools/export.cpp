#include "tools/export.h"

#include "core/log.h"
#include "core/tensor/safetensors.h"
#include "models/file_architecture.h"
#include "recipe/record.h"
#include "run/own_files.h"
#include "tools/export_metadata.h"

namespace lockstep {

void export_network(const fs::path& run, const std::string& network, std::optional<bool> wanted_ema,
                    const fs::path& out) {
  const Checkpoint checkpoint = find_checkpoint(run);
  const std::string name = checkpoint.choose_network(network);
  const bool validated_ema = delivers_average(checkpoint, name);
  const bool ema = wanted_ema.value_or(validated_ema);
  const SafetensorsFile source(checkpoint.weights_file(name, ema));
  const Recipe recipe = load_recipe(checkpoint.recipe_file());
  auto metadata = export_metadata(checkpoint, recipe, name, ema);

  if (fs::is_directory(out) || !out.has_filename()) {
    fail_input("--out must name a file, such as {}, but is a folder",
               (out / (name + ".safetensors")).string());
  }
  const fs::path folder = fs::absolute(out).parent_path();
  if (fs::exists(folder / "manifest.json") && fs::exists(folder / "recipe.toml")) {
    fail_input("--out must not be inside the checkpoint {}", folder.string());
  }
  check_may_replace_tensors(out, "lockstep_export", "an export");
  make_folder(folder);

  NamedTensors tensors;
  for (const auto& [key, entry] : source.header().tensors)
    tensors.push_back({key, source.read(key)});
  const Architecture* architecture = recipe.networks.at(name).architecture.get();
  if (const auto* defined = dynamic_cast<const FileArchitecture*>(architecture)) {
    // A state_dict has no place for a counter that the module keeps as a plain number.
    for (const auto& [key, tensor] : tensors) {
      if (defined->omits_key(key) && tensor.dim() == 0)
        metadata["state." + key] = fmt::format("{}", tensor.item<double>());
    }
    tensors = defined->as_state_dict(std::move(tensors));
  }
  write_safetensors(out, std::move(tensors), metadata);
  log::info("Wrote the {} weights of '{}' after step {} to {}", ema ? "averaged" : "raw", name,
            checkpoint.progress.step, out.string());
  if (ema != validated_ema)
    log::info("The run validated its {} weights", validated_ema ? "averaged" : "raw");
}

}  // namespace lockstep
