#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>

#include "core/checksum.h"
#include "core/file_system.h"

namespace lockstep {
namespace {

constexpr mode_t kFileMode = 0666;  // The user's umask narrows it.

class Descriptor {
 public:
  /// Retries, and throws "cannot `verb` `path`".
  Descriptor(std::string_view verb, const fs::path& path, int flags)
      : number_(retried_call(verb, path,
                             [&] { return ::open(path.c_str(), flags | O_CLOEXEC, kFileMode); })) {
    if (number_ < 0) fail_on_path(verb, path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// O_NONBLOCK keeps a named pipe from hanging the open; it has no effect on regular files.
constexpr int kReadFlags = O_RDONLY | O_NONBLOCK;

struct stat status_of_open(const Descriptor& file, const fs::path& path) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) fail_on_path("read", path);
  return status;
}

// The inode's number is left out, since a server that restarts may give another.
uint32_t version_of(const struct stat& status) {
  const std::array<int64_t, 3> facts = {status.st_size, status.st_mtim.tv_sec,
                                        status.st_mtim.tv_nsec};
  return static_cast<uint32_t>(checksum(facts.data(), sizeof facts));
}

// Takes what it has written off the front of `bytes`.
void write_all(int descriptor, std::string_view& bytes, const fs::path& path) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_on_path("write", path);
    bytes.remove_prefix(static_cast<size_t>(written));
  }
}

// The name is random, since process ids repeat between the hosts that share a disk.
fs::path temporary_name(const fs::path& path) {
  return path.parent_path() /
         fmt::format(".writing-{:08x}{:08x}", std::random_device()(), std::random_device()());
}

}  // namespace

std::string system_error_text() {
  return std::generic_category().message(errno);
}

InputFile::InputFile(fs::path path) : path_(std::move(path)), descriptor_(-1) {
  with_retries([&] {
    Descriptor file("read", path_, kReadFlags);
    const struct stat status = status_of_open(file, path_);
    if (!S_ISREG(status.st_mode)) {
      fail_input("cannot read {}: it is {}", path_.string(),
                 S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
    }
    size_ = static_cast<uint64_t>(status.st_size);
    version_ = version_of(status);
    descriptor_ = file.release();
  });
}

InputFile::~InputFile() {
  ::close(descriptor_);
}

// The descriptor keeps its number, so other threads may go on reading through it meanwhile.
void InputFile::reopen() const {
  const Descriptor fresh("read", path_, kReadFlags);
  if (version_of(status_of_open(fresh, path_)) != version_) {
    throw FileSystemError(fmt::format("{} was replaced while it was being read", path_.string()));
  }
  if (::dup3(fresh.get(), descriptor_, O_CLOEXEC) < 0) fail_on_path("read", path_);
}

void InputFile::read(uint64_t offset, void* data, size_t size) const {
  auto* bytes = static_cast<char*>(data);
  while (size > 0) {
    bool has_failed = false;
    const ssize_t got = with_retries([&] {
      if (std::exchange(has_failed, true)) reopen();
      const ssize_t result = ::pread(descriptor_, bytes, size, static_cast<off_t>(offset));
      if (result < 0 && errno != EINTR) fail_on_path("read", path_);
      return result;
    });
    if (got < 0) continue;
    if (got == 0) fail_input("{} is truncated: it has no byte {}", path_.string(), offset);
    bytes += got;
    offset += static_cast<uint64_t>(got);
    size -= static_cast<size_t>(got);
  }
}

AtomicFile::AtomicFile(fs::path path)
    : path_(std::move(path)), descriptor_(retried_call("write", path_, [&] {
        temporary_ = temporary_name(path_);
        return ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode);
      })) {
  if (descriptor_ < 0) fail_on_path("write", path_);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

// A failed write or sync is not repeated: it may stand for earlier bytes that the kernel has lost.
void AtomicFile::write(const void* data, size_t size) {
  std::string_view bytes(static_cast<const char*>(data), size);
  write_all(descriptor_, bytes, path_);
}

void AtomicFile::commit(bool durable) {
  // Network file systems report a full disk as late as the close.
  if ((durable && ::fsync(descriptor_) != 0) || ::close(std::exchange(descriptor_, -1)) != 0) {
    fail_on_path("write", path_);
  }
  rename_file(temporary_, path_);
  temporary_.clear();
  if (durable) sync_path(fs::absolute(path_).parent_path());
}

std::string read_file(const fs::path& file) {
  const InputFile input(file);
  std::string bytes(input.size(), '\0');
  input.read(0, bytes.data(), bytes.size());
  return bytes;
}

void write_file(const fs::path& file, std::string_view bytes, bool durable) {
  with_retries([&] {
    AtomicFile output(file);
    output.write(bytes);
    output.commit(durable);
  });
}

void append_to_file(const fs::path& file, std::string_view bytes) {
  with_retries([&] {
    const Descriptor output("write", file, O_WRONLY | O_CREAT | O_APPEND);
    write_all(output.get(), bytes, file);
  });
}

void make_folder(const fs::path& folder) {
  with_retries([&] {
    std::error_code error;
    fs::create_directories(folder, error);
    if (error) fail_with_errno(error.value(), "cannot make the folder " + folder.string());
  });
}

void sync_path(const fs::path& path) {
  with_retries([&] {
    const Descriptor file("sync", path, O_RDONLY);
    // Some file systems cannot sync a folder, and say so with EINVAL.
    if (::fsync(file.get()) == 0 || errno == EINVAL) return;
    const int error = errno;
    const std::string what = "cannot sync " + path.string();
    if (error == EINTR || S_ISDIR(status_of_open(file, path).st_mode)) fail_with_errno(error, what);
    // A file's second sync would succeed although its bytes are lost.
    throw FileSystemError(fmt::format("{}: {}", what, std::generic_category().message(error)));
  });
}

}  // namespace lockstep
