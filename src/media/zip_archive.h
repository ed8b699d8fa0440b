#pragma once

#include <zip.h>

#include <exception>
#include <memory>

#include "core/files.h"

namespace lockstep {

/// A zip file that libzip reads through an `InputFile`. Left to itself, the library retries nothing
/// and reports a failing disk as it does damage. One thread at a time may use it.
class ZipArchive {
 public:
  /// A file without a sound directory is an `InputError` whose message is the reason alone.
  explicit ZipArchive(const fs::path& file);

  zip_t* get() const { return archive_.get(); }
  /// Throws what a read threw inside the library, if one did. Call it after each use.
  void throw_read_failure() const;

 private:
  static zip_int64_t serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command);
  zip_int64_t read(void* data, uint64_t size);

  InputFile file_;
  uint64_t position_ = 0;
  std::exception_ptr failure_;
  zip_error_t error_{};
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive_{nullptr, zip_discard};
};

}  // namespace lockstep
