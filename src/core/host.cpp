#include "core/host.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <thread>

namespace lockstep {

std::string host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

cpu_set_t allowed_cores() {
  cpu_set_t cores{};
  if (::sched_getaffinity(0, sizeof cores, &cores) == 0) return cores;
  for (unsigned core = 0; core < std::thread::hardware_concurrency(); ++core) CPU_SET(core, &cores);
  return cores;
}

// getrusage would count the peak of the process that started this one.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return std::stoll(line.substr(line.find(':') + 1)) * 1024;
  }
  return 0;
}

std::filesystem::path program_file() {
  Dl_info symbol{};
  void* object = nullptr;
  ::dladdr1(reinterpret_cast<void*>(&program_file), &symbol, &object, RTLD_DL_LINKMAP);
  const std::string name = object != nullptr ? static_cast<link_map*>(object)->l_name : "";
  return name.empty() ? "/proc/self/exe" : name;  // The loader has no name for the program.
}

}  // namespace lockstep
