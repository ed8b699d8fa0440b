#include "core/tensor/safetensors_set.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/json.h"

namespace lockstep {
namespace {

fs::path weights_in_folder(const fs::path& folder) {
  std::set<std::string> indexes;
  std::set<std::string> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.')) continue;
    if (name.ends_with(".safetensors.index.json")) indexes.insert(name);
    if (name.ends_with(".safetensors")) found.insert(name);
  }
  if (!indexes.empty()) {
    // The other files are shards, but a model.safetensors beside its index is a second reading.
    std::erase_if(found,
                  [&](const std::string& name) { return !indexes.contains(name + ".index.json"); });
    found.merge(indexes);
  }
  if (found.size() == 1) return folder / *found.begin();
  if (found.empty()) {
    fail_input("{} is no run, and holds no safetensors file or index of them", folder.string());
  }
  fail_input("{} holds {}; name one", folder.string(), fmt::join(found, " and "));
}

// Returns the name of each tensor's shard.
std::map<std::string, std::string> read_weight_map(const fs::path& index) {
  const std::string text = read_file(index);
  if (json_nests_too_deeply(text)) fail_input("{} nests too deeply", index.string());
  try {
    return nlohmann::json::parse(text).at("weight_map").get<std::map<std::string, std::string>>();
  } catch (const nlohmann::json::exception&) {
    fail_input("{} is no index of safetensors shards: that is JSON with a \"weight_map\"",
               index.string());
  }
}

}  // namespace

SafetensorsSet::SafetensorsSet(const fs::path& path) {
  const fs::path file = fs::is_directory(path) ? weights_in_folder(path) : path;
  if (file.extension() == ".json") {
    add_shards(file);
  } else {
    add_file(file);
  }
}

void SafetensorsSet::add_file(const fs::path& file) {
  const SafetensorsFile& added = files_.emplace_back(file);
  for (const auto& [name, entry] : added.header().tensors) {
    if (const auto [holder, is_new] = holders_.emplace(name, &added); !is_new) {
      fail_input("both {} and {} hold '{}'", holder->second->path().string(), file.string(), name);
    }
    header_.tensors[name] = entry;
  }
  header_.metadata.insert(added.header().metadata.begin(), added.header().metadata.end());
}

void SafetensorsSet::add_shards(const fs::path& index) {
  std::set<std::string> opened;
  for (const auto& [name, shard] : read_weight_map(index)) {
    if (fs::path(shard).filename() != shard) {
      fail_input("{} lists '{}', but its shards must lie beside it", index.string(), shard);
    }
    const fs::path file = index.parent_path() / shard;
    if (opened.insert(shard).second) add_file(file);
    if (!has(name) || holders_.at(name)->path() != file) {
      fail_input("{} places '{}' in {}, which lacks it", index.string(), name, shard);
    }
  }
}

void SafetensorsSet::read_into(const std::string& name, const at::Tensor& target) const {
  holders_.at(name)->read_into(name, target);
}

}  // namespace lockstep
