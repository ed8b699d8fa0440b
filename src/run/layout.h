#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/files.h"
#include "core/tensor/safetensors.h"

namespace lockstep {

/// What a checkpoint says of a Python network beside its tensors, so that an export needs no code.
struct Layout {
  using Names = std::map<std::string, std::string>;

  /// Each key of the `state_dict`, with the key of its tensor in the checkpoint.
  Names state_dict;
  /// The digest of each frozen parameter that the factory rebuilds. A checkpoint may lack these.
  Names frozen;
  /// The name of the weights file in a folder that the model's own library loads, or "".
  std::string library_weights;
  Names library_keys;   ///< That file's keys, each with the key of its tensor in the checkpoint.
  Names library_files;  ///< The text of the folder's other files, by name.
  bool is_adapter = false;  ///< Whether that folder is loaded over a base model.

  static Layout parse(const std::string& json);
  std::string to_json() const;
};

std::string layout_file_name(const std::string& network);
/// Names the run folder's one copy of the frozen weights that its checkpoints leave out.
std::string frozen_file_name(const std::string& network);

/// Finds what goes with one of a checkpoint's files of weights, raw or averaged.
class CheckpointedWeights {
 public:
  /// Any other file, and the weights of a network that is not Python's, have no layout.
  explicit CheckpointedWeights(const fs::path& file);

  const std::optional<Layout>& layout() const { return layout_; }
  /// Whether the layout lists `key` as frozen.
  bool is_frozen(const std::string& key) const { return layout_ && layout_->frozen.contains(key); }
  const fs::path& frozen_copy() const { return frozen_copy_; }
  /// Reads a frozen tensor from the run's copy. Throws an `InputError` unless it has its digest.
  at::Tensor read_frozen(const std::string& key) const;

 private:
  std::optional<Layout> layout_;
  fs::path frozen_copy_;
  mutable std::optional<SafetensorsFile> opened_;
};

/// Hashes a tensor's values as float32, on any device, and waits for that device.
std::string digest_of(const at::Tensor& tensor);

}  // namespace lockstep
