// A job that goes wrong on request, for tests/e2e/test_ranks.py.
//
//   comm_faults FAULT [RANK|all] [TIMEOUT]
//
// Every step all-reduces a tensor; the fault strikes in step 3, with the all-reduce under way.

#include <ATen/ops/ones.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "comm/communicator.h"
#include "comm/launch.h"

namespace lockstep {
namespace {

volatile std::sig_atomic_t signalled = 0;

void hang() {
  std::this_thread::sleep_for(std::chrono::hours(1));
}

void strike(const std::string& fault) {
  if (fault == "input") fail_input("the input is wrong");
  if (fault == "error" || fault == "error-while-computing") fail("something broke");
  if (fault == "diverge") throw Error("the run diverged", ExitCode::kDiverged);
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "crash") std::raise(SIGSEGV);
  if (fault == "stop") std::raise(SIGSTOP);
  if (fault == "hang") hang();
}

ExitCode run(Communicator& comm, const std::string& fault, const std::string& victim) {
  const bool mine = victim == "all" || victim == std::to_string(comm.rank());
  fmt::print("rank {} of {} is process {}\n", comm.rank(), comm.size(), ::getpid());
  std::fflush(stdout);
  for (int step = 0; step < 5 || fault == "await-signal"; ++step) {
    comm.set_activity(fmt::format("step {}", step));
    for (const std::string& flag : comm.all_gather(signalled != 0 ? "stop" : "")) {
      if (!flag.empty()) return ExitCode::kContinue;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(step == 3 ? 100 : 5));
    if (step == 3 && mine && fault == "return") return ExitCode::kFinished;
    const Reduction sum{.plan = plan_sum(comm.size(), comm.size())};
    const auto request = comm.all_reduce({at::ones(1 << 20)}, sum);
    if (step == 3 && mine) strike(fault);
    if (step == 3 && fault == "error-while-computing") hang();
    if (step != 3 || fault != "return") request->wait();
  }
  return fault == "continue" && mine ? ExitCode::kContinue : ExitCode::kFinished;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) {
    std::signal(signal, [](int) { lockstep::signalled = 1; });
  }
  return static_cast<int>(lockstep::run_on_ranks([&](lockstep::Communicator& comm) {
    comm.barrier();
    comm.set_timeout(argc > 3 ? std::stod(words[3]) : 600);
    return lockstep::run(comm, words.at(1), argc > 2 ? words[2] : "all");
  }));
}
