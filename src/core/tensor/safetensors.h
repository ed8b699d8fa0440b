#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/files.h"
#include "core/safetensors_header.h"
#include "core/tensor/value.h"

namespace lockstep {

/// An open safetensors file. A damaged one is an `InputError` that names the file and the cause.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const fs::path& path);

  const fs::path& path() const { return file_.path(); }
  const SafetensorsHeader& header() const { return header_; }
  bool has(const std::string& name) const { return header_.tensors.contains(name); }

  /// Reads the named tensor into a new CPU tensor.
  at::Tensor read(const std::string& name) const;
  /// Fills `target`, which must have the stored shape and may have any type and device.
  void read_into(const std::string& name, const at::Tensor& target) const;

 private:
  const SafetensorsHeader::Entry& entry(const std::string& name) const;

  InputFile file_;
  SafetensorsHeader header_;
  uint64_t data_start_ = 0;
};

struct WrittenFile {
  uint64_t bytes = 0;
  uint64_t checksum = 0;
};

/// Writes atomically and durably. The bytes depend on the names, values and metadata alone.
/// With `fetch`, `tensors` give only shapes and types, and it is asked for each value in turn.
WrittenFile write_safetensors(const fs::path& path, NamedTensors tensors,
                              const std::map<std::string, std::string>& metadata = {},
                              const std::function<at::Tensor(const std::string&)>& fetch = {});

}  // namespace lockstep
