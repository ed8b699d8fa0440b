#pragma once

#include <string>

#include "models/architecture.h"

namespace lockstep {

/// A file that holds a network's code and first weights. A run keeps a copy of it.
struct ModelFile {
  fs::path path;
  fs::path copied_from;  ///< Where the user's own file was, if `path` is a run's copy.
};

/// An architecture that a file defines. Its network needs no `weights`, and a parameter that does
/// not require a gradient when it is built is frozen.
class FileArchitecture : public Architecture {
 public:
  bool has_own_weights() const final { return true; }
  /// The model file may be pointed elsewhere before the first `build`.
  virtual ModelFile& model_file() = 0;
  /// Whether PyTorch's `state_dict` lacks this buffer.
  virtual bool omits_key(const std::string& key) const = 0;
  /// Turns its parameters and buffers into that `state_dict`, which has a tied tensor under each of
  /// its names.
  virtual NamedTensors as_state_dict(NamedTensors state) const = 0;
};

/// Returns the file that defines an architecture, or null for a native network.
inline ModelFile* model_file_of(Architecture& architecture) {
  auto* defined = dynamic_cast<FileArchitecture*>(&architecture);
  return defined != nullptr ? &defined->model_file() : nullptr;
}

}  // namespace lockstep
