#include "infer/scratch_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <random>

#include "core/file_system.h"

namespace lockstep {

ScratchFile::ScratchFile(fs::path path) : path_(std::move(path)) {
  constexpr mode_t kMode = 0666;
  make_folder(path_.parent_path());
  descriptor_ = retried_call("write", path_, [&] {
    ::unlink(path_.c_str());
    return ::open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, kMode);
  });
  if (descriptor_ < 0) fail_on_path("write", path_);
}

ScratchFile::ScratchFile(const Nameless& place)
    : ScratchFile(place.folder / fmt::format(".writing-{:08x}{:08x}", std::random_device()(),
                                             std::random_device()())) {
  has_name_ = ::unlink(path_.c_str()) != 0;
}

ScratchFile::~ScratchFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (has_name_) ::unlink(path_.c_str());
}

void ScratchFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_on_path("write", path_);
    bytes.remove_prefix(static_cast<size_t>(written));
    size_ += static_cast<uint64_t>(written);
  }
}

void ScratchFile::read(uint64_t offset, void* data, size_t size) const {
  for (size_t done = 0; done < size;) {
    const ssize_t got = retried_call("read", path_, [&] {
      return ::pread(descriptor_, static_cast<char*>(data) + done, size - done,
                     static_cast<off_t>(offset + done));
    });
    if (got < 0) fail_on_path("read", path_);
    if (got == 0) fail("the scratch file {} has lost its end", path_.string());
    done += static_cast<size_t>(got);
  }
}

void ScratchFile::keep_as(const fs::path& target) {
  // What is replaced must not be lost to a crash before the new bytes are on the disk.
  const bool durable = path_exists(target);
  if ((durable && ::fsync(descriptor_) != 0) || ::close(std::exchange(descriptor_, -1)) != 0)
    fail_on_path("write", target);
  rename_file(path_, target);
  has_name_ = false;
  if (durable) sync_path(fs::absolute(target).parent_path());
}

}  // namespace lockstep
