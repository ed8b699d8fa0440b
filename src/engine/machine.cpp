#include "engine/machine.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <sched.h>
#include <torch/version.h>

#include <algorithm>
#include <fstream>

#include "core/checksum.h"
#include "core/host.h"
#include "core/log.h"
#include "core/tensor/cpu_memory.h"
#include "device/gpus.h"
#include "kernels/kernel_choice.h"
#include "kernels/tuned/routes.h"

namespace lockstep {
namespace {

// Collective. Divides this rank's cores by the number of ranks that may run on the same ones.
int64_t own_cores(Communicator& comm) {
  const cpu_set_t mask = allowed_cores();
  const std::string place = comm.host() + to_hex(checksum(&mask, sizeof mask));
  return std::max<int64_t>(CPU_COUNT(&mask) / std::ranges::count(comm.all_gather(place), place), 1);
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

// The choice of algorithms in cuBLAS and cuDNN follows the model of GPU and their own versions.
std::string gpu_name(at::Device device) {
  const Gpu gpu = survey_gpus().gpus.at(device.index());
  const std::string libraries = device.is_cuda() ? at::detail::getCUDAHooks().showConfig() : "";
  return fmt::format("{}, compute capability {}, CUDA build {}", gpu.name, gpu.compute_capability,
                     to_hex(checksum(libraries.data(), libraries.size())));
}

// Call this before the first operator on the GPU, since cuBLAS reads its variable as it starts.
void demand_deterministic_algorithms() {
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);  // NOLINT(concurrency-mt-unsafe)
  // With mere warnings, attention would keep its faster backward pass, which adds in any order.
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

}  // namespace

void set_up_process(const RunOptions& run, int64_t threads, bool on_cpu) {
  at::set_num_threads(static_cast<int>(threads));
  run.tuned ? keep_cpu_pages(/*of_any_size=*/false) : release_cpu_pages();
  kernel_choice();  // A wrong LOCKSTEP_KERNELS stops the run now.
  allow_cpu_kernels(run.tuned);
  use_tuned_operators(run.tuned && on_cpu);
  if (run.exact && !on_cpu) demand_deterministic_algorithms();
  // Under "fp32" these are PyTorch's own defaults.
  at::globalContext().setAllowTF32CuBLAS(run.precision == "tf32");
  at::globalContext().setAllowTF32CuDNN(run.precision != "ieee");
  at::globalContext().setBenchmarkCuDNN(run.cudnn_benchmark);
  at::globalContext().setDeterministicCuDNN(run.exact);
}

void restore_process() {
  release_cpu_pages();
  allow_cpu_kernels(true);
  use_tuned_operators(false);
}

at::Device set_up_alone(const RunOptions& run) {
  const GpuSurvey survey = run.device == "cpu" ? GpuSurvey() : survey_gpus();
  if (run.device == "cuda" && survey.gpus.empty()) {
    fail_input("run.device is \"cuda\", but there is no GPU: {}. Add --set run.device=cpu",
               survey.why_none);
  }
  const bool on_cpu = survey.gpus.empty();
  set_up_process(run, run.threads.value_or(run.exact ? 1 : at::get_num_threads()), on_cpu);
  return on_cpu ? at::kCPU : use_gpu(0);
}

Machine set_up_machine(const RunOptions& run, Communicator& comm) {
  comm.use_device(run.device);
  return adapt_machine(run, comm);
}

Machine adapt_machine(const RunOptions& run, Communicator& comm) {
  const bool on_cpu = comm.device().is_cpu();
  const int64_t cores = own_cores(comm);
  Machine machine;
  machine.threads = run.threads.value_or(run.exact || !on_cpu ? 1 : cores);
  machine.loader_threads =
      run.loader_threads.value_or(on_cpu ? 1 : std::clamp<int64_t>(cores - 1, 1, 8));
  set_up_process(run, machine.threads, on_cpu);
  if (run.tuned) keep_cpu_pages(/*of_any_size=*/true);
  if (!on_cpu && cores <= machine.loader_threads) {
    log::warning(
        "a rank has {} core(s) for itself and {} loader thread(s); ask for more CPUs a task", cores,
        machine.loader_threads);
  }
  if (!run.exact) return machine;

  machine.platform =
      fmt::format("{}; build {} on LibTorch {}; {} thread(s)",
                  on_cpu ? processor_name() : gpu_name(comm.device()),
                  to_hex(checksum_of_file(program_file())), TORCH_VERSION, machine.threads);
  if (kernel_choice() != "auto") machine.platform += "; LOCKSTEP_KERNELS=" + kernel_choice();
  const std::vector<std::string> all = comm.all_gather(machine.platform);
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
  if (device.is_cpu()) return peak_resident_bytes();
  return at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak;
}

}  // namespace lockstep
