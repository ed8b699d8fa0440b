#include "tools/export.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/log.h"
#include "core/tensor/safetensors.h"
#include "models/file_architecture.h"
#include "recipe/record.h"
#include "run/layout.h"
#include "run/own_files.h"
#include "tools/export_metadata.h"

namespace lockstep {
namespace {

// Checks that `file` may be written, and makes its folder.
void make_way_for_export(const fs::path& file, const std::string& usual_name) {
  if (fs::is_directory(file) || !file.has_filename()) {
    fail_input("--out must name a file, such as {}, but is a folder",
               (file / (usual_name + ".safetensors")).string());
  }
  const fs::path folder = fs::absolute(file).parent_path();
  if (fs::exists(folder / "manifest.json") && fs::exists(folder / "recipe.toml")) {
    fail_input("--out must not be inside the checkpoint {}", folder.string());
  }
  check_may_replace_tensors(file, "lockstep_export", "an export");
  make_folder(folder);
}

NamedTensors all_tensors_in(const SafetensorsFile& file) {
  NamedTensors tensors;
  for (const auto& [key, entry] : file.header().tensors) tensors.push_back({key, file.read(key)});
  return tensors;
}

NamedTensors state_dict_of(const SafetensorsFile& source, const Architecture& architecture,
                           ExportMetadata& metadata) {
  NamedTensors tensors = all_tensors_in(source);
  const auto* defined = dynamic_cast<const FileArchitecture*>(&architecture);
  if (defined == nullptr) return tensors;
  // A state_dict has no place for a counter that the module keeps as a plain number.
  for (const auto& [key, tensor] : tensors) {
    if (defined->omits_key(key) && tensor.dim() == 0)
      metadata["state." + key] = fmt::format("{}", tensor.item<double>());
  }
  return defined->as_state_dict(std::move(tensors));
}

// Reads a Python network's tensors under the names in `keys`. An adapter has no frozen ones.
NamedTensors python_tensors(const SafetensorsFile& source, const CheckpointedWeights& kept,
                            const Layout::Names& keys) {
  NamedTensors tensors;
  for (const auto& [name, key] : keys) {
    if (source.has(key) || !kept.is_frozen(key)) {
      tensors.push_back({name, source.read(key)});
    } else if (fs::exists(kept.frozen_copy())) {
      tensors.push_back({name, kept.read_frozen(key)});
    } else if (!kept.layout()->is_adapter) {
      fail_input(
          "the checkpoint leaves out frozen weights such as '{}', and there is no {}. A network "
          "that no phase trains has none, and is as its factory makes it",
          key, kept.frozen_copy().string());
    }
  }
  return tensors;
}

void write_library_folder(const fs::path& folder, const SafetensorsFile& source,
                          const CheckpointedWeights& kept, const ExportMetadata& metadata) {
  const Layout& layout = *kept.layout();
  const fs::path weights = folder / layout.library_weights;
  if (fs::exists(folder) && !fs::is_directory(folder))
    fail_input("--out {} must be a folder, or end in .safetensors", folder.string());
  // Only the weights carry a mark, and they vouch for the files beside them.
  std::vector<std::string> others = {layout.library_weights + ".index.json"};
  for (const auto& [name, text] : layout.library_files) {
    if (!fs::exists(weights)) others.push_back(name);
  }
  for (const std::string& name : others) {
    if (!fs::exists(folder / name)) continue;
    fail_input("{} exists and is not an export's, so it is not replaced; use another --out",
               (folder / name).string());
  }
  NamedTensors tensors = python_tensors(source, kept, layout.library_keys);
  make_way_for_export(weights, "model");
  write_safetensors(weights, std::move(tensors), metadata);
  for (const auto& [name, text] : layout.library_files) write_file(folder / name, text);
}

}  // namespace

void export_network(const fs::path& run, const std::string& network, std::optional<bool> wanted_ema,
                    const fs::path& out) {
  const Checkpoint checkpoint = find_checkpoint(run);
  const std::string name = checkpoint.choose_network(network);
  const bool validated_ema = delivers_average(checkpoint, name);
  const bool ema = wanted_ema.value_or(validated_ema);
  const SafetensorsFile source(checkpoint.weights_file(name, ema));
  const CheckpointedWeights kept(source.path());
  const Recipe recipe = load_recipe(checkpoint.recipe_file());
  ExportMetadata metadata = export_metadata(checkpoint, recipe, name, ema);

  const std::optional<Layout>& layout = kept.layout();
  if (layout && !layout->library_weights.empty() && out.extension() != ".safetensors") {
    write_library_folder(out, source, kept, metadata);
  } else if (layout && layout->is_adapter && out.filename() == layout->library_weights) {
    write_library_folder(fs::absolute(out).parent_path(), source, kept, metadata);
  } else {
    NamedTensors tensors =
        layout ? python_tensors(source, kept, layout->state_dict)
               : state_dict_of(source, *recipe.networks.at(name).architecture, metadata);
    if (layout && tensors.size() < layout->state_dict.size()) {
      log::info(
          "The base model's weights are left out, so load this over it with strict=False. With a "
          "folder as --out, peft loads the adapter");
    }
    make_way_for_export(out, name);
    write_safetensors(out, std::move(tensors), metadata);
  }
  log::info("Wrote the {} weights of '{}' after step {} to {}", ema ? "averaged" : "raw", name,
            checkpoint.progress.step, out.string());
  if (ema != validated_ema)
    log::info("The run validated its {} weights", validated_ema ? "averaged" : "raw");
}

void export_optimizer(const fs::path& run, const std::string& phase, const fs::path& out) {
  const Checkpoint checkpoint = find_checkpoint(run);
  std::vector<std::string> phases;
  for (const PhaseSpec& spec : load_recipe(checkpoint.recipe_file()).phases) {
    if (checkpoint.has(optimizer_file_name(spec.name))) phases.push_back(spec.name);
  }
  const std::string name = phase.empty() && phases.size() == 1 ? phases[0] : phase;
  if (std::ranges::count(phases, name) == 0)
    fail_input("--phase must name one of the phases that train: {}", fmt::join(phases, ", "));
  const SafetensorsFile source(checkpoint.folder / optimizer_file_name(name));
  make_way_for_export(out, "optimizer");
  write_safetensors(out, all_tensors_in(source),
                    {{"format", "pt"},
                     {"lockstep_export", std::to_string(kExportVersion)},
                     {"phase", name},
                     {"step", std::to_string(checkpoint.progress.step)}});
  log::info("Wrote the optimiser of phase {} after step {} to {}", name, checkpoint.progress.step,
            out.string());
}

}  // namespace lockstep
