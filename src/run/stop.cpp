#include "run/stop.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "core/text.h"
#include "supervisor/attempt.h"

namespace lockstep {
namespace {

std::atomic<double> job_start = unix_time();  // The process's start, or its `StopScope`'s.

// A shared file system's metadata server should not hear from every step.
constexpr double kSecondsBetweenLooks = 0.25;

// These variables are process-wide because a signal handler can reach no other state.
std::atomic<int> caught_signal = 0;
std::atomic<pid_t> launcher_process = 0;  // It is set while a `LauncherPause` lives.
std::atomic<bool> launcher_paused = false;
std::atomic<unsigned> pause_seconds = 1;
// The kernel sends the launcher CONT when this pipe closes, so even a killed rank lets it go on.
std::array<int, 2> pause_pipe = {-1, -1};

void continue_launcher(int /*number*/) {
  if (const pid_t process = launcher_process.exchange(0); process != 0 && launcher_paused)
    ::kill(process, SIGCONT);
}

void note_signal(int number) {
  caught_signal = number;
  const pid_t process = launcher_process;
  // The sender does not matter, since Slurm signals the launcher and the ranks at once.
  if (number != SIGTERM || process == 0 || launcher_paused.exchange(true)) return;
  const int interrupted_error = errno;
  for (const int end : pause_pipe) ::fcntl(end, F_SETFL, O_ASYNC);
  ::kill(process, SIGSTOP);
  // Another thread may have ended the pause meanwhile.
  if (launcher_process == 0) ::kill(process, SIGCONT);
  ::alarm(pause_seconds);
  errno = interrupted_error;
}

// Finds the nearest ancestor that is Open MPI's launcher or daemon, past any wrapper, or 0.
pid_t find_open_mpi_launcher() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) return 0;
  for (pid_t process = ::getppid(); process > 1;) {
    std::string line;  // "PID (NAME) STATE PARENT ..."
    if (!std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line)) break;
    const size_t start = line.find('(') + 1;
    const size_t end = line.rfind(')');
    if (matches_any({"mpirun*", "mpiexec*", "prte*", "orte*"}, line.substr(start, end - start)))
      return process;
    process = static_cast<pid_t>(std::strtol(line.c_str() + end + 3, nullptr, 10));
  }
  return 0;
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGUSR1, SIGTERM, SIGINT}) ::sigaction(number, &action, nullptr);
  // A file size limit then fails the write, which is reported, instead of killing the process.
  std::signal(SIGXFSZ, SIG_IGN);
}

double job_began() {
  return job_start;
}

StopScope::StopScope() {
  for (const int number : {SIGUSR1, SIGTERM, SIGINT, SIGXFSZ, SIGALRM})
    ::sigaction(number, nullptr, &former_[number]);
  job_start = unix_time();
  caught_signal = 0;
  catch_stop_signals();
}

StopScope::~StopScope() {
  for (const auto& [number, action] : former_) ::sigaction(number, &action, nullptr);
}

LauncherPause::LauncherPause() {
  const pid_t process = find_open_mpi_launcher();
  if (process == 0 || ::pipe2(pause_pipe.data(), O_CLOEXEC) != 0) return;
  for (const int end : pause_pipe) {  // Whichever end closes first, the other one signals.
    ::fcntl(end, F_SETOWN, process);
    ::fcntl(end, F_SETSIG, SIGCONT);
  }
  struct sigaction action{};
  action.sa_handler = continue_launcher;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGALRM, &action, nullptr);
  launcher_process = process;
}

LauncherPause::~LauncherPause() {
  continue_launcher(0);
  if (launcher_paused.exchange(false)) ::alarm(0);
  for (int& end : pause_pipe) {
    if (end >= 0) ::close(std::exchange(end, -1));
  }
}

void LauncherPause::allow(double seconds) {
  constexpr double kLongest = 1e6;
  pause_seconds = static_cast<unsigned>(std::clamp(seconds, 1.0, kLongest));
  if (launcher_paused) ::alarm(pause_seconds);
}

StopWatcher::StopWatcher(const fs::path& run, std::optional<double> time_limit, bool is_root)
    : stop_file_(run / "STOP"), is_root_(is_root) {
  // A restart by a supervisor does not begin the time limit anew.
  const std::optional<Attempt> attempt = Attempt::of_this_process();
  if (time_limit)
    deadline_ =
        (attempt && attempt->restart > 0 ? attempt->job_began : job_start.load()) + *time_limit;
  const char* job_end = std::getenv("SLURM_JOB_END_TIME");  // NOLINT(concurrency-mt-unsafe)
  if (const double end = job_end != nullptr ? std::strtod(job_end, nullptr) : 0; end > 0) {
    // The batch script needs a moment too, to requeue the job.
    constexpr double kScriptSeconds = 10;
    deadline_ = std::min(deadline_.value_or(end), end - kScriptSeconds);
  }
}

std::string StopWatcher::reason(double reserve_seconds) {
  if (is_root_ && (!since_look_ || since_look_->seconds() > kSecondsBetweenLooks)) {
    since_look_.emplace();
    std::error_code unreadable;
    if (fs::exists(stop_file_, unreadable)) {
      return fmt::format("the file {} exists; remove it before going on", stop_file_.string());
    }
  }
  if (const int number = caught_signal; number != 0) {
    return fmt::format("signal {}", number == SIGUSR1   ? "USR1"
                                    : number == SIGTERM ? "TERM"
                                                        : "INT");
  }
  if (is_root_ && deadline_ && unix_time() + reserve_seconds > *deadline_)
    return "the time limit is near";
  return "";
}

}  // namespace lockstep
