#pragma once

#include <deque>
#include <map>
#include <string>

#include "core/tensor/safetensors.h"

namespace lockstep {

/// Tensors that lie in one safetensors file, or in the shards of a model.safetensors.index.json.
class SafetensorsSet {
 public:
  /// `path` is a file, an index, or a folder that holds one of either. Throws `InputError`.
  explicit SafetensorsSet(const fs::path& path);

  /// The entries and the metadata of all files. An entry's offsets are those in its own file.
  const SafetensorsHeader& header() const { return header_; }
  bool has(const std::string& name) const { return header_.tensors.contains(name); }
  /// Fills `target`, of any type and device, from the named tensor, which must exist.
  void read_into(const std::string& name, const at::Tensor& target) const;

 private:
  void add_file(const fs::path& file);
  void add_shards(const fs::path& index);

  std::deque<SafetensorsFile> files_;
  std::map<std::string, const SafetensorsFile*> holders_;  // The file that holds each tensor.
  SafetensorsHeader header_;
};

}  // namespace lockstep
