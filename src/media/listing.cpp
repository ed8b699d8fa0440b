#include "media/listing.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <set>

#include "core/error.h"

namespace lockstep {
namespace {

int64_t modification_time(const struct stat& status) {
  // Unsigned, so that a date beyond 2262 wraps.
  return static_cast<int64_t>((static_cast<uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000) +
                              status.st_mtim.tv_nsec);
}

class FolderWalk {
 public:
  FolderWalk(fs::path root, const fs::path& leave_out) : root_(std::move(root)) {
    struct stat status{};
    if (::stat(leave_out.c_str(), &status) == 0) left_out_ = {status.st_dev, status.st_ino};
  }

  Listing run() && {
    // Every real folder comes before any link, and each in order of name, so that which name a
    // folder is listed under does not depend on the file system's order.
    real_.insert("");
    while (!real_.empty() || !linked_.empty()) {
      auto& pending = real_.empty() ? linked_ : real_;
      enter(pending.extract(pending.begin()).value());
    }
    std::ranges::sort(listing_.files, {}, &ListedFile::name);
    return std::move(listing_);
  }

 private:
  using Identity = std::pair<dev_t, ino_t>;

  void enter(const std::string& name) {
    const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir((root_ / name).c_str()), ::closedir);
    struct stat status{};
    if (!folder || ::fstat(::dirfd(folder.get()), &status) != 0) {
      const std::string cause = system_error_text();
      if (name.empty()) fail_input("cannot read the folder {}: {}", root_.string(), cause);
      listing_.files.push_back({.name = name, .problem = "cannot read the folder: " + cause});
      return;
    }
    const Identity identity = {status.st_dev, status.st_ino};
    if (identity == left_out_) return;
    if (!entered_.insert(identity).second) {
      ++listing_.skipped;
      return;
    }
    errno = 0;
    while (const dirent* entry = ::readdir(folder.get())) {
      add(::dirfd(folder.get()), entry->d_name, name.empty() ? "" : name + '/');
      errno = 0;
    }
    if (errno != 0) fail("cannot list {}: {}", (root_ / name).string(), system_error_text());
  }

  void add(int folder, const std::string& entry, const std::string& prefix) {
    if (entry == "." || entry == "..") return;
    if (entry.starts_with('.')) {
      ++listing_.skipped;
      return;
    }
    struct stat status{};
    const bool exists = ::fstatat(folder, entry.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0;
    const bool is_link = exists && S_ISLNK(status.st_mode);
    if (!exists || (is_link && ::fstatat(folder, entry.c_str(), &status, 0) != 0)) {
      const std::string cause = system_error_text();
      listing_.files.push_back({.name = prefix + entry,
                                .problem = (is_link ? "broken link: " : "cannot read: ") + cause});
    } else if (S_ISDIR(status.st_mode)) {
      (is_link ? linked_ : real_).insert(prefix + entry);
    } else if (S_ISREG(status.st_mode)) {
      listing_.files.push_back(
          {.name = prefix + entry, .size = status.st_size, .modified = modification_time(status)});
    } else {
      ++listing_.skipped;
    }
  }

  fs::path root_;
  Identity left_out_{};
  std::set<Identity> entered_;
  std::set<std::string> real_;
  std::set<std::string> linked_;
  Listing listing_;
};

}  // namespace

ListedFile describe_file(const fs::path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) {
    return {.name = file.filename(), .problem = "cannot read: " + system_error_text()};
  }
  return {file.filename(), status.st_size, modification_time(status)};
}

Listing list_folder(const fs::path& folder, const fs::path& leave_out) {
  return FolderWalk(folder, leave_out).run();
}

}  // namespace lockstep
