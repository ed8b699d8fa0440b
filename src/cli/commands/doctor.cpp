#include <ATen/Version.h>
#include <ATen/ops/empty.h>
#include <H5public.h>
#include <torch/version.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <numeric>

#include "cli/command.h"
#include "comm/communicator.h"
#include "comm/launch.h"
#include "comm/nccl/api.h"
#include "core/host.h"
#include "core/log.h"
#include "core/text.h"
#include "device/gpus.h"
#include "device/transfer.h"

namespace lockstep {
namespace {

struct DoctorOptions {
  std::string device = "auto";
  int64_t megabytes = 25;
};

void print_finding(const Communicator& comm, std::string_view name, std::string_view text) {
  if (comm.rank() == 0) fmt::print("{:<12}{}\n", name, printable(text));
}

void print_versions(const Communicator& comm) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  H5get_libversion(&major, &minor, &patch);
  print_finding(comm, "lockstep",
                fmt::format("{}, {} build", program_version(), built_for_gpus() ? "CUDA" : "CPU"));
  print_finding(comm, "LibTorch", fmt::format("{}, {}", TORCH_VERSION, at::get_cpu_capability()));
  print_finding(comm, "MPI", mpi_version());
  print_finding(comm, "HDF5", fmt::format("{}.{}.{}", major, minor, patch));
  if (built_for_gpus()) {
    print_finding(comm, "CUDA", describe_cuda());
    print_finding(comm, "NCCL", nccl::describe_version());
  }
  const GpuSurvey survey = survey_gpus();
  print_finding(comm, "GPUs",
                survey.gpus.empty() ? "none: " + survey.why_none
                                    : fmt::format("{} on {}", survey.gpus.size(), comm.host()));
  // The versions matter most when joining the GPUs then fails or hangs.
  std::fflush(stdout);
}

void print_ranks(Communicator& comm) {
  std::string device = "cpu";
  if (!comm.device().is_cpu()) {
    const Gpu gpu = survey_gpus().gpus.at(comm.device().index());
    device = fmt::format("{} ({}, compute capability {}, {}, {})", comm.device().str(), gpu.name,
                         gpu.compute_capability,
                         format_bytes(static_cast<double>(gpu.memory_bytes)), gpu.id);
  }
  const cpu_set_t allowed = allowed_cores();
  const int cores = CPU_COUNT(&allowed);
  const auto lines = comm.all_gather(fmt::format("{}, local rank {} of {}, {}, may use {} core{}",
                                                 comm.host(), comm.local_rank(), comm.local_size(),
                                                 device, cores, cores == 1 ? "" : "s"));
  for (size_t rank = 0; rank < lines.size(); ++rank) {
    print_finding(comm, fmt::format("rank {}", rank), lines[rank]);
  }
  if (std::ranges::count(comm.all_gather(cores), 1) > 0) {
    log::warning(
        "a rank is bound to one core, which its loader must share; use launch/run "
        "(lockstep-run, once installed), mpirun --bind-to none or srun --cpus-per-task");
  }
}

std::string describe_transport(const Communicator& comm) {
  if (!comm.device().is_cpu()) return "NCCL; NCCL_DEBUG=INFO shows its choice of links";
  if (comm.size() == 1) return "none: one process";
  return comm.local_size() == comm.size() ? "MPI through shared memory" : "MPI between hosts";
}

// Returns the slowest rank's median time, in seconds.
double time_collective(Communicator& comm, int repeats, const std::function<void()>& prepare,
                       const std::function<void()>& run) {
  std::vector<double> seconds;
  for (int i = 0; i < repeats; ++i) {
    prepare();
    comm.barrier();
    const auto start = std::chrono::steady_clock::now();
    run();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  return std::ranges::max(comm.all_gather(seconds[seconds.size() / 2]));
}

void test_all_reduce(Communicator& comm, int64_t bytes, bool exact) {
  const int size = comm.size();
  const Reduction sum{.plan = plan_sum(size, size), .ordered = exact};
  const at::Tensor data = at::empty({bytes / 4}, at::device(comm.device()).dtype(at::kFloat));
  const auto await_device = [&] { data[0].item<float>(); };
  const double seconds = time_collective(
      comm, 7,
      [&] {
        data.fill_(comm.rank() + 1);
        await_device();
      },
      [&] {
        comm.all_reduce({data}, sum)->wait();
        await_device();
      });
  const int expected = size * (size + 1) / 2;
  if (const auto wrong = data.ne(expected).sum().item<int64_t>(); wrong > 0) {
    fail("the all-reduce got {} of {} sums wrong", wrong, data.numel());
  }
  comm.barrier();
  std::string text = "correct";
  if (size > 1) {
    const double sent = 2.0 * static_cast<double>(bytes) * (size - 1) / size;
    text += fmt::format("; {} in {:.2f} ms, each rank sending {}/s",
                        format_bytes(static_cast<double>(bytes)), seconds * 1e3,
                        format_bytes(sent / seconds));
  }
  print_finding(comm, exact ? "exact mode" : "all-reduce", text);
}

// Tests what a step with a sharded optimiser does: an upload, a reduce-scatter and an all-gather.
void test_sharding(Communicator& comm, bool compress) {
  constexpr int64_t kShard = 1000;
  const int size = comm.size();
  const auto pinned = at::dtype(at::kFloat).pinned_memory(!comm.device().is_cpu());
  // Only one term is not zero, so that bfloat16 holds the sum on any number of ranks.
  const at::Tensor source =
      at::empty({size, kShard}, pinned).fill_(comm.rank() == size - 1 ? 3 : 0);
  const at::Tensor data = upload({source}, comm.device())[0];
  const Reduction sum{.plan = plan_sum(size, size),
                      .ordered = false,
                      .compress = compress,
                      .owned = std::vector<int64_t>(size, kShard)};
  comm.all_reduce({data}, sum)->wait();
  std::vector<int> owners(size);
  std::iota(owners.begin(), owners.end(), 0);
  comm.broadcast_from_owners(data.unbind(), owners);
  if (const auto wrong = data.ne(3).sum().item<int64_t>(); wrong > 0) {
    fail("a {}reduce-scatter and all-gather got {} of {} sums wrong", compress ? "compressed " : "",
         wrong, data.numel());
  }
}

ExitCode examine(Communicator& comm, const DoctorOptions& options) {
  if (options.megabytes < 1 || options.megabytes > 4000) {
    fail_input("--megabytes must be from 1 to 4000, not {}", options.megabytes);
  }
  comm.set_timeout(120);
  print_versions(comm);
  comm.set_activity("choosing devices");
  comm.use_device(options.device);
  print_ranks(comm);
  print_finding(comm, "transport", describe_transport(comm));

  comm.set_activity("the all-reduce test");
  test_all_reduce(comm, options.megabytes * 1'000'000, false);
  // On the CPU both modes move data in the same way.
  if (!comm.device().is_cpu()) test_all_reduce(comm, options.megabytes * 1'000'000, true);
  comm.set_activity("the sharding test");
  for (const bool compress : {false, true}) test_sharding(comm, compress);
  comm.barrier();
  print_finding(comm, "sharding", "correct, with and without compression");
  if (comm.size() > 1) {
    const double seconds = time_collective(comm, 101, [] {}, [&] { comm.all_gather("status"); });
    print_finding(comm, "control", fmt::format("an all-gather takes {:.3f} ms", seconds * 1e3));
  }
  return ExitCode::kFinished;
}

}  // namespace

Command doctor_command() {
  const auto options = std::make_shared<DoctorOptions>();
  return {.name = "doctor",
          .summary = "Show versions, devices and where each rank runs, and test an all-reduce",
          .arguments = {{"--device",
                         &options->device,
                         "As a recipe's run.device",
                         false,
                         {"auto", "cpu", "cuda"}},
                        {"--megabytes", &options->megabytes, "The size of the test's all-reduce"}},
          .run = [options] {
            // Only Open MPI knows which network it chose, and it says so only as it starts.
            if (!find_launcher().one_host) ::setenv("OMPI_MCA_ompi_display_comm", "mpi_init", 0);
            return run_on_ranks([&](Communicator& comm) { return examine(comm, *options); });
          }};
}

}  // namespace lockstep
