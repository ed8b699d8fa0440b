#include "supervisor/warden.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>

#include "comm/launch.h"
#include "core/error.h"
#include "core/host.h"
#include "core/processes.h"
#include "supervisor/attempt.h"
#include "supervisor/held_sockets.h"

namespace lockstep::supervisor {
namespace {

// A supervisor that has not answered a failure in this time cannot hear the warden, as when an
// option sends the ranks' errors to files. The launcher is then left to end the job.
constexpr double kAnswerSeconds = 15;
// A warden that is cut off from its supervisor does not wait for the survivors for ever.
constexpr double kLongestHoldSeconds = 3600;

// Open MPI leaves these files behind when its ranks are killed, and restarts would fill the memory.
std::set<std::string> shared_segments_of(const std::vector<pid_t>& processes) {
  std::set<std::string> files;
  for (const pid_t process : processes) {
    std::ifstream maps(fmt::format("/proc/{}/maps", process));
    for (std::string line; std::getline(maps, line);) {
      const size_t start = line.find(" /dev/shm/sm_segment.");
      if (start != std::string::npos) files.insert(line.substr(start + 1));
    }
  }
  return files;
}

class Warden {
 public:
  Warden(const Command& rank, double beat_seconds) : beat_seconds_(beat_seconds) {
    adopt_orphans();
    const pid_t warden = ::getpid();
    report("up", place_.processes);
    rank_ = ::fork();
    if (rank_ < 0) fail("cannot start the rank on {}", host_);
    if (rank_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != warden) ::_exit(1);
    become(rank);
  }

  int run() {
    const std::optional<int> status = await_rank();
    if (status && WIFEXITED(*status) && is_orderly(WEXITSTATUS(*status))) {
      report("exited", WEXITSTATUS(*status));
      return WEXITSTATUS(*status);
    }
    // The rank may have been a wrapper, or have had workers. Its end is reported only after theirs.
    if (!status) remove_segments();
    while (!kill_descendants(::getpid())) tick();
    const bool exited = status && WIFEXITED(*status);
    const int value = exited ? WEXITSTATUS(*status) : status ? WTERMSIG(*status) : SIGKILL;
    report(exited ? "exited" : "killed", value);
    for (const double ended = steady_seconds(); !is_dismissed(); tick()) {
      const double longest = requests_ > 0 ? kLongestHoldSeconds : kAnswerSeconds;
      if (is_job_ending_ || steady_seconds() - ended > longest) return exited ? value : 128 + value;
    }
    remove_segments();
    return 0;
  }

 private:
  void remove_segments() const {
    for (const std::string& file : segments_) ::unlink(file.c_str());
  }

  bool is_dismissed() const { return requests_ > 1 || ::getppid() != launcher_; }

  void report(const char* what, int value) const {
    write_error_stream(
        fmt::format("{}{} {} {} {}\n", kWardenMark, what, place_.index, value, host_));
  }

  // Returns the rank's status, or nothing if the warden is dismissed first.
  std::optional<int> await_rank() {
    const bool uses_tcp = !place_.one_host || place_.name == "srun";
    const double began = steady_seconds();
    for (double next_look = began; !is_dismissed(); tick()) {
      int status = 0;
      for (pid_t child = 0; (child = ::waitpid(-1, &status, WNOHANG)) > 0;) {
        if (child != rank_) continue;
        rank_ = 0;
        return status;
      }
      if (const double now = steady_seconds(); place_.processes > 1 && now >= next_look) {
        const std::vector<pid_t> processes = descendants_of(::getpid());
        if (uses_tcp) sockets_.follow(processes);
        if (segments_.empty()) segments_ = shared_segments_of(processes);
        next_look = now + std::min((now - began) / 20, 5.0);  // Most are opened at the start.
      }
    }
    return std::nullopt;
  }

  void tick() {
    for (const auto& [number, sender] : signals_.wait(0.1)) {
      if (number == SIGUSR2) {
        ++requests_;
      } else if (sender != launcher_ && rank_ > 0) {  // The launcher signals the rank by itself.
        ::kill(rank_, number);
      } else if (number == SIGTERM) {
        is_job_ending_ = true;
      }
    }
    if (beat_seconds_ > 0 && steady_seconds() - last_beat_ >= beat_seconds_) {
      last_beat_ = steady_seconds();
      report("up", place_.processes);
    }
  }

  const Signals signals_{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};
  const Launcher place_ = find_launcher();
  const std::string host_ = host_name();
  const pid_t launcher_ = ::getppid();
  double beat_seconds_;
  double last_beat_ = steady_seconds();
  pid_t rank_ = 0;
  int requests_ = 0;
  bool is_job_ending_ = false;
  HeldSockets sockets_;
  std::set<std::string> segments_;
};

bool is_warden_of(const std::filesystem::path& process, const std::string& supervisor) {
  struct stat owner{};
  if (::stat(process.c_str(), &owner) != 0 || owner.st_uid != ::geteuid()) return false;
  std::ifstream command(process / "cmdline");
  Words words(3);
  for (std::string& word : words) std::getline(command, word, '\0');
  return words[1] == kWardenFlag && words[2].starts_with(supervisor + ':');
}

}  // namespace

bool is_orderly(int64_t code) {
  const auto known = static_cast<ExitCode>(code);
  return known == ExitCode::kFinished || known == ExitCode::kBadInput ||
         known == ExitCode::kDiverged || known == ExitCode::kContinue;
}

int run_warden(const Words& words) {
  if (words.size() < 3) fail_input("{} is for lockstep-run's own use", kWardenFlag);
  const Command rank = {{words.begin() + 2, words.end()},
                        {{"LOCKSTEP_SUPERVISED", "1"}, {Attempt::kVariable, words[0]}}};
  return Warden(rank, std::stod(words[1])).run();
}

int run_probe(const std::string& supervisor) {
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::optional<int64_t> process = parse_integer(entry.path().filename().string());
    if (!process || !is_warden_of(entry.path(), supervisor)) continue;
    // A rank that cannot be killed keeps its GPU, and so its host must not answer.
    while (!kill_descendants(static_cast<pid_t>(*process))) continue;
    ::kill(static_cast<pid_t>(*process), SIGKILL);
  }
  fmt::print("{}{}\n", kWardenMark, host_name());
  return 0;
}

}  // namespace lockstep::supervisor
