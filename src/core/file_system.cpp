#include "core/file_system.h"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <system_error>
#include <thread>

namespace lockstep {
namespace {

// NFS and Lustre report a server that is restarting or out of reach in all of these ways.
bool errno_may_pass(int error) {
  constexpr std::array kPassing = {ESTALE,      EIO,       EINTR,        EAGAIN,       ETIMEDOUT,
                                   EBUSY,       ENOMEM,    ENOBUFS,      ENFILE,       ENOLCK,
                                   EREMOTEIO,   ENOTCONN,  ECONNRESET,   ECONNABORTED, ECONNREFUSED,
                                   ESHUTDOWN,   EHOSTDOWN, EHOSTUNREACH, ENETDOWN,     ENETRESET,
                                   ENETUNREACH, ENOLINK,   ECOMM};
  return std::ranges::find(kPassing, error) != kPassing.end();
}

}  // namespace

bool errno_blames_input(int error) {
  constexpr std::array kInput = {ENOENT, ENOTDIR, EISDIR, EACCES, EPERM,     EROFS,       ELOOP,
                                 EEXIST, ENXIO,   EINVAL, EILSEQ, ENOTEMPTY, ENAMETOOLONG};
  return std::ranges::find(kInput, error) != kInput.end();
}

void fail_with_errno(int error, std::string_view what) {
  const std::string message = fmt::format("{}: {}", what, std::generic_category().message(error));
  if (errno_blames_input(error)) throw InputError(message);
  if (errno_may_pass(error)) throw TransientError(message);
  throw FileSystemError(message);
}

void fail_on_path(std::string_view verb, const fs::path& path) {
  const int error = errno;
  fail_with_errno(error, fmt::format("cannot {} {}", verb, path.string()));
}

void back_off(const TransientError& error, int failures) {
  constexpr int kAttempts = 10;
  if (failures >= kAttempts) {
    throw FileSystemError(fmt::format("{} ({} attempts)", error.what(), kAttempts));
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(5) * (1 << failures));
}

fs::file_type type_of_path(const fs::path& path) {
  using enum fs::file_type;
  struct stat status{};
  if (retried_call("read", path, [&] { return ::stat(path.c_str(), &status); }) != 0) {
    return errno == ENOENT || errno == ENOTDIR ? not_found : none;
  }
  if (S_ISDIR(status.st_mode)) return directory;
  return S_ISREG(status.st_mode) ? regular : unknown;
}

bool path_exists(const fs::path& path) {
  const fs::file_type type = type_of_path(path);
  return type != fs::file_type::not_found && type != fs::file_type::none;
}

std::vector<std::string> names_in_folder(const fs::path& folder) {
  return with_retries([&] {
    const std::unique_ptr<DIR, int (*)(DIR*)> open(::opendir(folder.c_str()), ::closedir);
    if (!open) fail_on_path("read the folder", folder);
    std::vector<std::string> names;
    for (errno = 0; const dirent* entry = ::readdir(open.get()); errno = 0) {
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
    if (errno != 0) fail_on_path("read the folder", folder);
    std::ranges::sort(names);
    return names;
  });
}

void remove_file(const fs::path& file) {
  if (retried_call("remove", file, [&] { return ::unlink(file.c_str()); }) != 0 &&
      errno != ENOENT) {
    fail_on_path("remove", file);
  }
}

void rename_file(const fs::path& from, const fs::path& to) {
  int attempts = 0;
  const auto attempt = [&] {
    ++attempts;
    return ::rename(from.c_str(), to.c_str());
  };
  if (retried_call("write", to, attempt) == 0) return;
  const int error = errno;
  // A server may carry out a request whose answer is then lost.
  if (error == ENOENT && attempts > 1 && path_exists(to)) return;
  fail_with_errno(error, fmt::format("cannot write {}", to.string()));
}

}  // namespace lockstep
