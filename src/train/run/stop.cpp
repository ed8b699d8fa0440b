#include "train/run/stop.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>

namespace lockstep {
namespace {

std::atomic<int> caught_signal = 0;
const double kProcessStart = unix_time();

// A shared file system's metadata server should not hear from every step.
constexpr double kSecondsBetweenLooks = 0.25;

void note_signal(int number) {
  caught_signal = number;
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

StopWatcher::StopWatcher(const fs::path& run, std::optional<double> time_limit, bool leader)
    : stop_file_(run / "STOP"), leader_(leader) {
  if (time_limit) deadline_ = kProcessStart + *time_limit;
  const char* job_end = std::getenv("SLURM_JOB_END_TIME");  // NOLINT(concurrency-mt-unsafe)
  if (const double end = job_end != nullptr ? std::strtod(job_end, nullptr) : 0; end > 0) {
    // The batch script needs a moment too, to requeue the job.
    constexpr double kScriptSeconds = 10;
    deadline_ = std::min(deadline_.value_or(end), end - kScriptSeconds);
  }
}

std::string StopWatcher::reason(double reserve_seconds) {
  if (leader_ && (!since_look_ || since_look_->seconds() > kSecondsBetweenLooks)) {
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
  if (leader_ && deadline_ && unix_time() + reserve_seconds > *deadline_)
    return "the time limit is near";
  return "";
}

}  // namespace lockstep
