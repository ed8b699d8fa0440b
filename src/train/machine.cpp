#include "train/machine.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <sched.h>
#include <sys/resource.h>
#include <torch/version.h>

#include <algorithm>
#include <fstream>

#include "core/checksum.h"
#include "core/host.h"
#include "core/log.h"
#include "core/tensor/cpu_memory.h"
#include "nn/kernel_choice.h"

namespace lockstep {
namespace {

// Collective. The cores that this rank may run on, over the ranks that may run on the same ones.
int64_t own_cores(Communicator& ranks) {
  const cpu_set_t mask = allowed_cores();
  const std::string place = ranks.host() + to_hex(checksum(&mask, sizeof mask));
  return std::max<int64_t>(CPU_COUNT(&mask) / std::ranges::count(ranks.all_gather(place), place),
                           1);
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  std::string name;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    const bool wanted = line.starts_with("model") || line.starts_with("cpu family");
    if (wanted && line.find(':') != std::string::npos) name += line.substr(line.find(':') + 1);
  }
  return name.empty() ? "unknown CPU" : "CPU" + name;
}

std::string gpu_name(at::Device device) {
  const std::string config = at::detail::getCUDAHooks().showConfig();
  const auto total = at::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second;
  return fmt::format("GPU of {} GiB, CUDA build {}", total >> 30U,
                     to_hex(checksum(config.data(), config.size())));
}

}  // namespace

void set_up_process(const RunOptions& run, int64_t threads) {
  at::set_num_threads(static_cast<int>(threads));
  keep_cpu_pages(/*of_any_size=*/false);
  kernel_choice();  // A wrong one stops the run now.
  at::globalContext().setAllowTF32CuBLAS(run.precision == "tf32");
  at::globalContext().setAllowTF32CuDNN(run.precision == "tf32");
  at::globalContext().setBenchmarkCuDNN(!run.exact);
  at::globalContext().setDeterministicCuDNN(run.exact);
}

Machine set_up_machine(const RunOptions& run, Communicator& ranks) {
  // cuBLAS reads this when it starts, and is not deterministic without it.
  if (run.exact)
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);  // NOLINT(concurrency-mt-unsafe)
  ranks.use_device(run.device);
  const bool on_cpu = ranks.device().is_cpu();
  if (run.exact && !on_cpu)
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);

  const int64_t cores = own_cores(ranks);
  Machine machine;
  machine.threads = run.threads.value_or(run.exact || !on_cpu ? 1 : cores);
  machine.loader_threads =
      run.loader_threads.value_or(on_cpu ? 1 : std::clamp<int64_t>(cores - 1, 1, 8));
  set_up_process(run, machine.threads);
  keep_cpu_pages(/*of_any_size=*/true);
  if (!on_cpu && cores <= machine.loader_threads) {
    log::warning(
        "a rank has {} core(s) for itself and {} loader thread(s); ask for more CPUs a task", cores,
        machine.loader_threads);
  }
  if (!run.exact) return machine;

  machine.platform =
      fmt::format("{}; build {} on LibTorch {}; {} thread(s)",
                  on_cpu ? processor_name() : gpu_name(ranks.device()),
                  to_hex(checksum_of_file("/proc/self/exe")), TORCH_VERSION, machine.threads);
  if (kernel_choice() != "auto") machine.platform += "; LOCKSTEP_KERNELS=" + kernel_choice();
  const std::vector<std::string> all = ranks.all_gather(machine.platform);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    fail_input(
        "run.exact needs one kind of device and one build, but rank 0 has \"{}\" and rank {} has "
        "\"{}\"",
        all[0], rank, all[rank]);
  }
  return machine;
}

int64_t peak_memory(at::Device device) {
  if (!device.is_cpu())
    return at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak;
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return int64_t{usage.ru_maxrss} * 1024;
}

}  // namespace lockstep
