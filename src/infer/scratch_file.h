#pragma once

#include <cstdint>
#include <string_view>

#include "core/files.h"

namespace lockstep {

/// A new file that is written in order and may be read anywhere. It is removed with the object,
/// unless it was kept. Its folder is made if need be.
class ScratchFile {
 public:
  /// Replaces what lies at `path`, so that a rerun clears away what a killed job left.
  explicit ScratchFile(fs::path path);
  /// Makes a file in `folder` that has no name, and so never outlives the process.
  struct Nameless {
    fs::path folder;
  };
  explicit ScratchFile(const Nameless& place);
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  uint64_t size() const { return size_; }
  void append(std::string_view bytes);
  void read(uint64_t offset, void* data, size_t size) const;
  /// Closes the file and renames it over `target`, durably if that replaces something.
  void keep_as(const fs::path& target);

 private:
  fs::path path_;
  int descriptor_ = -1;
  bool has_name_ = true;
  uint64_t size_ = 0;
};

}  // namespace lockstep
