#include "engine/frozen_weights.h"

#include <ATen/ATen.h>

#include "core/file_system.h"
#include "models/python/python_network.h"

namespace lockstep {
namespace {

// These sums show a change at each save, without bringing the tensors to the host for a digest.
std::vector<int64_t> sums_of_bits(const NamedTensors& tensors) {
  std::vector<at::Tensor> sums;
  for (const auto& [key, tensor] : tensors)
    sums.push_back(tensor.detach().view(-1).view(at::kInt).sum(at::kInt));
  if (sums.empty()) return {};
  const at::Tensor host = at::stack(sums).cpu().to(at::kLong);
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

}  // namespace

FrozenWeights::FrozenWeights(const ManagedNetwork& network, bool trained,
                             const std::vector<std::string>& loaded)
    : layout_(Layout::parse(network.python()->layout())),
      needs_copy_(trained && !layout_.is_adapter) {
  if (!network.python()->can_be_rebuilt()) return;
  std::set<std::string> saved(loaded.begin(), loaded.end());
  for (const auto& [key, tensor] : network.trainable()) {
    if (trained) saved.insert(key);
  }
  for (const auto& [exported, key] : layout_.library_keys) {
    if (layout_.is_adapter) saved.insert(key);
  }
  for (const auto& [key, tensor] : network.network().parameters()) {
    if (!saved.contains(key) && tensor.is_floating_point()) tensors_.push_back({key, tensor});
  }
  first_sums_ = sums_of_bits(tensors_);
}

std::set<std::string> FrozenWeights::unchanged() const {
  const std::vector<int64_t> sums = sums_of_bits(tensors_);
  std::set<std::string> keys;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] == first_sums_[i]) keys.insert(tensors_[i].name);
  }
  return keys;
}

void FrozenWeights::keep_in(RunFolder& folder, const std::string& name, bool resumes) const {
  Layout layout = layout_;
  for (const auto& [key, tensor] : tensors_) layout.frozen[key] = digest_of(tensor);
  folder.keep_file(layout_file_name(name), layout.to_json());
  const fs::path copy = folder.path() / frozen_file_name(name);
  if (needs_copy_ && !tensors_.empty() && !(resumes && path_exists(copy)))
    write_safetensors(copy, tensors_, {{"format", "pt"}});
}

}  // namespace lockstep
