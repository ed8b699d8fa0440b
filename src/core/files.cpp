#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr mode_t kFileMode = 0666;  // The user's umask narrows it.

bool write_all(int descriptor, const void* data, size_t size) {
  const auto* bytes = static_cast<const char*>(data);
  while (size > 0) {
    const ssize_t written = ::write(descriptor, bytes, size);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return false;
    bytes += written;
    size -= static_cast<size_t>(written);
  }
  return true;
}

// Random, since process ids repeat between the hosts that share a disk.
fs::path name_aside(const fs::path& path) {
  return path.parent_path() /
         fmt::format(".writing-{:08x}{:08x}", std::random_device()(), std::random_device()());
}

}  // namespace

std::string system_error_text() {
  return std::generic_category().message(errno);
}

// O_NONBLOCK keeps a named pipe from hanging the open; it has no effect on regular files.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_input("cannot read {}: {}", path_.string(), system_error_text());
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail_input("cannot read {}: it is {}", path_.string(),
               S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
  }
  size_ = static_cast<uint64_t>(status.st_size);
}

InputFile::~InputFile() {
  ::close(descriptor_);
}

void InputFile::read(uint64_t offset, void* data, size_t size) const {
  auto* bytes = static_cast<char*>(data);
  while (size > 0) {
    const ssize_t got = ::pread(descriptor_, bytes, size, static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail("cannot read {}: {}", path_.string(), system_error_text());
    if (got == 0) fail_input("{} is truncated: it has no byte {}", path_.string(), offset);
    bytes += got;
    offset += static_cast<uint64_t>(got);
    size -= static_cast<size_t>(got);
  }
}

AtomicFile::AtomicFile(fs::path path)
    : path_(std::move(path)),
      aside_(name_aside(path_)),
      descriptor_(::open(aside_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode)) {
  if (descriptor_ >= 0) return;
  const bool wrong_place = errno == ENOENT || errno == ENOTDIR || errno == EACCES || errno == EROFS;
  throw Error(fmt::format("cannot write {}: {}", path_.string(), system_error_text()),
              wrong_place ? ExitCode::kBadInput : ExitCode::kFailed);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!aside_.empty()) ::unlink(aside_.c_str());
}

void AtomicFile::write(const void* data, size_t size) {
  if (!write_all(descriptor_, data, size)) {
    fail("cannot write {}: {}", path_.string(), system_error_text());
  }
}

void AtomicFile::commit(bool durable) {
  // Network file systems report a full disk as late as the close.
  if ((durable && ::fsync(descriptor_) != 0) || ::close(std::exchange(descriptor_, -1)) != 0 ||
      ::rename(aside_.c_str(), path_.c_str()) != 0) {
    const ExitCode code = errno == EISDIR ? ExitCode::kBadInput : ExitCode::kFailed;
    throw Error(fmt::format("cannot write {}: {}", path_.string(), system_error_text()), code);
  }
  aside_.clear();
  if (durable) sync_path(fs::absolute(path_).parent_path());
}

std::string read_file(const fs::path& file) {
  const InputFile input(file);
  std::string bytes(input.size(), '\0');
  input.read(0, bytes.data(), bytes.size());
  return bytes;
}

void write_file(const fs::path& file, std::string_view bytes, bool durable) {
  AtomicFile output(file);
  output.write(bytes);
  output.commit(durable);
}

void append_to_file(const fs::path& file, std::string_view bytes) {
  const int descriptor = ::open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, kFileMode);
  const bool written = descriptor >= 0 && write_all(descriptor, bytes.data(), bytes.size());
  const std::string cause = written ? "" : system_error_text();
  if (descriptor >= 0) ::close(descriptor);
  if (!written) fail("cannot write {}: {}", file.string(), cause);
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error) return;
  throw Error(fmt::format("cannot make the folder {}: {}", folder.string(), error.message()),
              error == std::errc::no_space_on_device ? ExitCode::kFailed : ExitCode::kBadInput);
}

void sync_path(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Some file systems cannot sync a folder, and say so with EINVAL.
  const bool synced = descriptor >= 0 && (::fsync(descriptor) == 0 || errno == EINVAL);
  const std::string cause = synced ? "" : system_error_text();
  if (descriptor >= 0) ::close(descriptor);
  if (!synced) fail("cannot sync {}: {}", path.string(), cause);
}

}  // namespace lockstep
