#include "run/layout.h"

#include <nlohmann/json.hpp>

#include "core/checksum.h"
#include "core/file_system.h"
#include "core/json.h"
#include "core/text.h"

namespace lockstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Layout, state_dict, frozen, library_weights,
                                                library_keys, library_files, is_adapter)

Layout Layout::parse(const std::string& json) {
  if (json_nests_too_deeply(json)) fail_input("a network's layout nests too deeply");
  Layout layout;
  try {
    nlohmann::json::parse(json).get_to(layout);
  } catch (const nlohmann::json::exception&) {
    fail_input("a network's layout is malformed");
  }
  const auto check_name = [](const fs::path& name) {
    if (name != name.filename())
      fail_input("a network's layout names the file {}, which is in another folder", name.string());
  };
  check_name(layout.library_weights);
  for (const auto& [name, text] : layout.library_files) check_name(name);
  return layout;
}

std::string Layout::to_json() const {
  return nlohmann::json(*this).dump(2) + '\n';
}

std::string layout_file_name(const std::string& network) {
  return "layout." + network + ".json";
}

std::string frozen_file_name(const std::string& network) {
  return "frozen." + network + ".safetensors";
}

CheckpointedWeights::CheckpointedWeights(const fs::path& file) {
  if (!matches_any({"network.?*.safetensors", "ema.?*.safetensors"}, file.filename().string()))
    return;
  const std::string network = file.stem().extension().string().substr(1);
  const fs::path folder = fs::absolute(file).lexically_normal().parent_path();
  if (!path_exists(folder / layout_file_name(network))) return;
  layout_ = Layout::parse(read_file(folder / layout_file_name(network)));
  // A checkpoint that has left its run may have been given the copy.
  frozen_copy_ = folder / frozen_file_name(network);
  if (!path_exists(frozen_copy_) && folder.parent_path().filename() == "checkpoints")
    frozen_copy_ = folder.parent_path().parent_path() / frozen_file_name(network);
}

at::Tensor CheckpointedWeights::read_frozen(const std::string& key) const {
  if (!opened_) opened_.emplace(frozen_copy_);
  at::Tensor tensor = opened_->read(key);
  if (digest_of(tensor) != layout_->frozen.at(key))
    fail_input("{} does not have the '{}' that the run trained with", frozen_copy_.string(), key);
  return tensor;
}

std::string digest_of(const at::Tensor& tensor) {
  const at::Tensor host = tensor.detach().cpu().to(at::kFloat).contiguous();
  return to_hex(checksum(host.const_data_ptr(), host.nbytes()));
}

}  // namespace lockstep
