#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace lockstep {

namespace fs = std::filesystem;

// Throughout, a path that is missing or forbidden is an `InputError`. A fault of the machine is
// retried for some seconds where that is safe, and is then a `FileSystemError` (file_system.h).

/// A file open for reading at any offset, from any thread. One that ends too soon is an
/// `InputError`. After a fault it is opened again, unless it has been replaced meanwhile.
class InputFile {
 public:
  explicit InputFile(fs::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const fs::path& path() const { return path_; }
  uint64_t size() const { return size_; }
  void read(uint64_t offset, void* data, size_t size) const;

 private:
  void reopen() const;

  fs::path path_;
  int descriptor_;
  uint32_t version_ = 0;  // A hash of its size and time.
  uint64_t size_ = 0;
};

/// Writes beside `path` and renames over it on `commit`, so that readers see the old file or the
/// whole new one. Without a commit, the destructor removes what was written. After a
/// `TransientError` from `write` or `commit` the file must be begun again, as `write_file` does.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t size);
  void write(std::string_view bytes) { write(bytes.data(), bytes.size()); }
  /// With `durable`, returns only once the file and its name would survive a power cut.
  void commit(bool durable = true);

 private:
  fs::path path_;
  fs::path temporary_;
  int descriptor_;
};

std::string read_file(const fs::path& file);
void write_file(const fs::path& file, std::string_view bytes, bool durable = true);
/// Appends with one write call, creating the file if need be.
void append_to_file(const fs::path& file, std::string_view bytes);

/// Creates the folder and its parents.
void make_folder(const fs::path& folder);
/// Makes a file's bytes, or a folder's names, durable.
void sync_path(const fs::path& path);

/// Returns the text of the present `errno`.
std::string system_error_text();

}  // namespace lockstep
