#include "engine/weights.h"

#include <fmt/ranges.h>

#include <set>

#include "core/tensor/safetensors_set.h"
#include "core/text.h"
#include "models/file_architecture.h"
#include "run/layout.h"

namespace lockstep {
namespace {

std::string first_few(const char* heading, std::vector<std::string> keys) {
  constexpr size_t kShown = 6;
  const size_t count = keys.size();
  if (count == 0) return "";
  keys.resize(std::min(count, kShown));
  return fmt::format("\n  {} {}: {}{}", count, heading, fmt::join(keys, ", "),
                     count > kShown ? ", ..." : "");
}

SafetensorsSet open_weights(const fs::path& file) {
  try {
    return SafetensorsSet(file);
  } catch (const InputError&) {
    const fs::path ending = file.extension();
    if (ending.empty() && file.parent_path().filename() == "blobs") {
      fail_input(
          "{} is no safetensors file. If you named a link to an index, as in Hugging Face's cache, "
          "name the link's folder instead",
          file.string());
    }
    if (!fs::exists(file) || (ending != ".pth" && ending != ".pt" && ending != ".ckpt")) throw;
    fail_input(
        "{} is not a safetensors file; `python -m lockstep convert` makes one of a PyTorch "
        "checkpoint",
        file.string());
  }
}

// Returns the likely cause of keys that do not fit, as a further line of the error.
std::string misfit_hint(const SafetensorsHeader& header, const std::string& missing_key) {
  for (const auto& [key, entry] : header.tensors) {
    if (missing_key.empty() || !key.ends_with("." + missing_key)) continue;
    return fmt::format("\n  The file has {}; try prefix = \"{}\"", key,
                       key.substr(0, key.size() - missing_key.size()));
  }
  const auto exported = header.metadata.find("network");
  if (exported == header.metadata.end()) return "";
  return "\n  The file is an export of " + printable(exported->second);
}

// Checks the tensors that the factory has rebuilt, and returns the keys that it took from the copy.
std::set<std::string> restore_frozen(const NamedTensors& tensors, const CheckpointedWeights& kept,
                                     const LoadOptions& options) {
  std::set<std::string> changed;
  for (const auto& [name, tensor] : tensors) {
    if (digest_of(tensor) != kept.layout()->frozen.at(options.prefix + name)) changed.insert(name);
  }
  if (changed.empty()) return changed;
  const bool has_copy = fs::exists(kept.frozen_copy());
  if (!has_copy || !options.use_frozen_copy) {
    fail_input("the factory no longer gives the frozen weights that the run trained with{}\n{}",
               first_few("changed", {changed.begin(), changed.end()}),
               has_copy ? "Restore them, or add --accept-changes to go on with the run's copy"
                        : "Restore them; a model from a hub can be pinned with `revision`");
  }
  for (const auto& [name, tensor] : tensors) {
    if (!changed.contains(name)) continue;
    const at::Tensor copy = kept.read_frozen(options.prefix + name);
    if (copy.sizes() != tensor.sizes()) {
      fail_input("the frozen weight {} was {}, but is now {}", name, format_shape(copy.sizes()),
                 format_shape(tensor.sizes()));
    }
    tensor.detach().copy_(copy);
  }
  return changed;
}

}  // namespace

NamedTensors state_of(const Network& network) {
  NamedTensors all = network.parameters();
  for (NamedTensor& buffer : network.buffers()) all.push_back(std::move(buffer));
  return all;
}

std::vector<std::string> load_weights(const Network& network, const Architecture& architecture,
                                      const fs::path& file, const LoadOptions& options) {
  const std::string& prefix = options.prefix;
  const std::vector<std::string>& skip = options.skip;
  const SafetensorsSet source = open_weights(file);
  NamedTensors wanted = state_of(network);
  const auto* defined = dynamic_cast<const FileArchitecture*>(&architecture);
  std::erase_if(wanted, [&](const NamedTensor& entry) {
    const bool may_lack = defined != nullptr && defined->omits_key(entry.name);
    return matches_any(skip, entry.name) || (may_lack && !source.has(prefix + entry.name));
  });

  std::set<std::string> names;
  const CheckpointedWeights kept(file);
  NamedTensors left_out;
  std::erase_if(wanted, [&](const NamedTensor& entry) {
    if (source.has(prefix + entry.name) || !kept.is_frozen(prefix + entry.name)) return false;
    left_out.push_back(entry);
    return true;
  });
  // A file may hold a tied tensor under any of its names.
  const std::map<std::string, std::string> aliases = network.aliases();
  std::map<std::string, std::string> stored_as;
  for (const auto& [name, tensor] : wanted) stored_as[name] = prefix + name;
  for (const auto& [alias, name] : aliases) {
    if (!source.has(prefix + name) && source.has(prefix + alias)) stored_as[name] = prefix + alias;
  }
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  std::vector<std::string> unexpected;
  for (const auto& [name, tensor] : wanted) {
    names.insert(name);
    const auto stored = source.header().tensors.find(stored_as.at(name));
    if (stored == source.header().tensors.end()) {
      missing.push_back(name);
    } else if (tensor.sizes() != at::IntArrayRef(stored->second.shape)) {
      misshapen.push_back(fmt::format("{} is {} but must be {}", name,
                                      format_shape(stored->second.shape),
                                      format_shape(tensor.sizes())));
    }
  }
  for (const auto& [key, entry] : source.header().tensors) {
    if (!key.starts_with(prefix)) continue;
    const std::string name = key.substr(prefix.size());
    if (architecture.ignores_key(name) || aliases.contains(name)) continue;
    if (!names.contains(name) && !matches_any(skip, name)) unexpected.push_back(name);
  }
  if (!missing.empty() || !misshapen.empty() || !unexpected.empty()) {
    const bool none_found = !missing.empty() && missing.size() == wanted.size();
    fail_input(
        "{} does not fit the network; see its options, or 'prefix' and 'skip' in its "
        "weights{}{}{}{}",
        file.string(), first_few("missing", missing), first_few("unexpected", unexpected),
        first_few("misshapen", misshapen),
        misfit_hint(source.header(), none_found ? missing[0] : ""));
  }
  names.merge(restore_frozen(left_out, kept, options));
  for (const auto& [name, tensor] : wanted) source.read_into(stored_as.at(name), tensor);
  refresh_derived_weights(network);
  return {names.begin(), names.end()};
}

}  // namespace lockstep
