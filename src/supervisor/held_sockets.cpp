#include "supervisor/held_sockets.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

namespace lockstep::supervisor {
namespace {

// Older C libraries lack these numbers, which are the same on every processor that we run on.
constexpr long kPidfdOpen = 434;
constexpr long kPidfdGetfd = 438;

bool is_internet_socket(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  return ::getsockname(socket.number(), reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
         (address.ss_family == AF_INET || address.ss_family == AF_INET6);
}

bool is_connected(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  return ::getpeername(socket.number(), reinterpret_cast<sockaddr*>(&address), &size) == 0;
}

}  // namespace

void HeldSockets::follow(const std::vector<pid_t>& processes) {
  if (rlimit files{}; held_.empty() && ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  for (auto& [name, held] : held_) ++held.looks_missed;
  for (const pid_t process : processes) {
    const Descriptor handle(static_cast<int>(::syscall(kPidfdOpen, process, 0)));
    if (handle.number() < 0) continue;
    std::error_code gone;
    std::filesystem::directory_iterator file(fmt::format("/proc/{}/fd", process), gone);
    for (; !gone && file != std::default_sentinel; file.increment(gone)) {
      std::error_code closed;
      const std::string name = std::filesystem::read_symlink(file->path(), closed);
      if (!name.starts_with("socket:")) continue;
      if (const auto known = held_.find(name); known != held_.end()) {
        known->second.looks_missed = 0;
        continue;
      }
      const int number = std::stoi(file->path().filename());
      Descriptor copy(static_cast<int>(::syscall(kPidfdGetfd, handle.number(), number, 0)));
      if (!is_internet_socket(copy)) {
        held_[name] = {};
      } else if (is_connected(copy)) {
        held_[name] = {std::move(copy)};
      }
    }
  }
  // A dying process has closed its files a moment before its end can be seen.
  std::erase_if(held_, [](const auto& entry) { return entry.second.looks_missed > 2; });
}

}  // namespace lockstep::supervisor
