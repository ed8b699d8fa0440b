#include "media/listing.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "core/file_system.h"

namespace lockstep {
namespace {

int64_t modification_time(const struct stat& status) {
  // The arithmetic is unsigned, so that a date beyond 2262 wraps.
  return static_cast<int64_t>((static_cast<uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000) +
                              status.st_mtim.tv_nsec);
}

// Returns false, with `errno` set, where the path is missing or forbidden.
bool read_status(const fs::path& path, struct stat& status, bool follow_link = true) {
  return retried_call("read", path, [&] {
           return follow_link ? ::stat(path.c_str(), &status) : ::lstat(path.c_str(), &status);
         }) == 0;
}

class FolderWalk {
 public:
  FolderWalk(fs::path root, const fs::path& leave_out) : root_(std::move(root)) {
    struct stat status{};
    if (read_status(leave_out, status)) left_out_ = {status.st_dev, status.st_ino};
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
    const fs::path folder = root_ / name;
    const auto try_access = [&] { return ::faccessat(AT_FDCWD, folder.c_str(), R_OK, AT_EACCESS); };
    struct stat status{};
    if (!read_status(folder, status) || retried_call("read", folder, try_access) != 0) {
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
    const std::string prefix = name.empty() ? "" : name + '/';
    for (const std::string& entry : names_in_folder(folder)) add(entry, prefix);
  }

  void add(const std::string& entry, const std::string& prefix) {
    if (entry.starts_with('.')) {
      ++listing_.skipped;
      return;
    }
    struct stat status{};
    const fs::path path = root_ / (prefix + entry);
    const bool exists = read_status(path, status, /*follow_link=*/false);
    const bool is_link = exists && S_ISLNK(status.st_mode);
    if (!exists || (is_link && !read_status(path, status))) {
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
  if (!read_status(file, status)) {
    const std::string cause = system_error_text();
    return {.name = file.filename(), .problem = "cannot read: " + cause};
  }
  return {file.filename(), status.st_size, modification_time(status)};
}

Listing list_folder(const fs::path& folder, const fs::path& leave_out) {
  return FolderWalk(folder, leave_out).run();
}

}  // namespace lockstep
