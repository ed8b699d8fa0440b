#include "infer/job_hash.h"

#include <algorithm>
#include <set>

#include "config/code.h"
#include "core/checksum.h"
#include "core/file_system.h"
#include "models/file_architecture.h"

namespace lockstep {
namespace {

void hash_network(const Network& network, Checksum& hash) {
  for (const NamedTensors& tensors : {network.parameters(), network.buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      const at::Tensor host = tensor.detach().cpu().contiguous();
      hash.add(name);
      hash.add(host.const_data_ptr(), host.nbytes());
    }
  }
}

void hash_file_if_any(const fs::path& file, Checksum& hash) {
  if (type_of_path(file) == fs::file_type::regular) hash.add(to_hex(checksum_of_file(file)));
}

// The files that the recipe names may import their neighbours.
void hash_code(const Recipe& recipe, Checksum& hash) {
  std::set<fs::path> folders;
  for (const CodeUse& use : code_uses(recipe.tree)) {
    std::string module = use.code.reference.substr(0, use.code.reference.rfind(':'));
    if (!module.ends_with(".py")) {
      std::ranges::replace(module, '.', '/');
      module += ".py";
    }
    const fs::path file = use.code.folder / module;
    if (path_exists(file)) folders.insert(file.parent_path());
  }
  for (const fs::path& folder : folders) {
    for (const std::string& name : names_in_folder(folder)) {
      if (name.ends_with(".py")) hash_file_if_any(folder / name, hash);
    }
  }
}

// A table's text without `key`, which says only where something lies.
std::string text_without(Node table, const char* key) {
  table.erase(key);
  return table.text();
}

}  // namespace

uint64_t hash_of_job(const InferRequest& request, const std::optional<Checkpoint>& checkpoint,
                     const Recipe& recipe, const std::string& task,
                     const std::map<std::string, InputPreparation>& inputs,
                     const Networks& networks) {
  Checksum hash;
  hash.add(fmt::format("{} {} {} {}\n", request.seed, recipe.run.precision, recipe.run.steps,
                       recipe.sample_rate().value_or(0)));
  hash.add(recipe.tree.find("infer")->find(task)->text());
  if (const Node* data = recipe.tree.find("data")) {
    for (const auto& [key, table] : *data->as<Node::Table>())
      hash.add(key + text_without(table, "store"));
  }
  for (const auto& [key, how] : inputs) {
    hash.add(fmt::format("{} {} {}\n", how.sample_rate.value_or(0), how.channels,
                         how.crop ? how.crop->short_side : -1));
  }
  for (const auto& [name, network] : networks) {
    const NetworkSpec& spec = recipe.networks.at(name);
    hash.add(recipe.tree.find("networks")->find(name)->text());
    if (const ModelFile* model = model_file_of(*spec.architecture))
      hash_file_if_any(model->path, hash);
    hash_network(network.network(), hash);
    if (network.averaged() != nullptr) hash_network(*network.averaged(), hash);
  }
  if (checkpoint) {  // Its files include the injectors' statistics, and the run's own code.
    for (const auto& [name, file] : checkpoint->files) hash.add(name + to_hex(file.checksum));
  }
  if (!checkpoint || !request.overrides.empty()) hash_code(recipe, hash);
  return hash.value();
}

}  // namespace lockstep
