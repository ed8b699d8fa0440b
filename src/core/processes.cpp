#include "core/processes.h"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>

namespace lockstep {
namespace {

// The first thread of a killed process is a zombie while the others still hold its memory and GPU.
bool has_ended(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  bool is_zombie = false;
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("State:\tZ") || line.starts_with("State:\tX")) is_zombie = true;
    if (line.starts_with("Threads:")) return is_zombie && line == "Threads:\t1";
  }
  return true;
}

}  // namespace

std::vector<pid_t> descendants_of(pid_t process) {
  std::vector<pid_t> found = {process};
  for (size_t i = 0; i < found.size(); ++i) {
    std::error_code gone;
    std::filesystem::directory_iterator thread(fmt::format("/proc/{}/task", found[i]), gone);
    for (; !gone && thread != std::default_sentinel; thread.increment(gone)) {
      std::ifstream children(thread->path() / "children");
      for (pid_t child = 0; children >> child;) found.push_back(child);
    }
  }
  std::erase_if(found, [&](pid_t it) { return it == process || has_ended(it); });
  return found;
}

}  // namespace lockstep
