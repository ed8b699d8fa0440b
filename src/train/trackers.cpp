#include "train/trackers.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/embedded.h"
#include "core/error.h"
#include "core/log.h"
#include "core/processes.h"
#include "run/clock.h"

namespace lockstep {

EmbeddedFile tracking_program();

namespace {

// The follower gives up by itself a second earlier, and ends its clients' processes too.
constexpr double kFollowerExitSeconds = 6;
constexpr double kClientCheckSeconds = 120;

std::string python_for_trackers() {
  const char* python = std::getenv("LOCKSTEP_PYTHON");  // NOLINT(concurrency-mt-unsafe)
  return python != nullptr && *python != '\0' ? python : "python3";
}

std::string why_python_cannot_run() {
  return fmt::format(
      "trackers need a Python with their clients, but {} cannot be run: {}. Name one in "
      "LOCKSTEP_PYTHON",
      python_for_trackers(), system_error_text());
}

// The program's text travels in the environment, so that `ps` shows a short command.
class TrackingCommand {
 public:
  TrackingCommand(const std::vector<std::string>& arguments,
                  const std::vector<std::string>& trackers)
      : words_{python_for_trackers(), "-P", "-c",
               "import os; exec(os.environ.pop('LOCKSTEP_TRACKING'))"},
        program_("LOCKSTEP_TRACKING=" + std::string(tracking_program().text)) {
    for (const std::string& tracker : trackers) words_.push_back("--to=" + tracker);
    words_.insert(words_.end(), arguments.begin(), arguments.end());
    for (std::string& word : words_) argv_.push_back(word.data());
    argv_.push_back(nullptr);
    environment_.push_back(program_.data());
    for (char** entry = environ; *entry != nullptr; ++entry) environment_.push_back(*entry);
    environment_.push_back(nullptr);
  }

  // Returns only if it fails, with `errno` set.
  void replace_this_process() { ::execvpe(argv_[0], argv_.data(), environment_.data()); }

  // Returns the new process, which leads a group of its own, and a socket to its standard streams.
  std::pair<pid_t, int> spawn() {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      fail("cannot start the trackers' follower: {}", system_error_text());
    posix_spawn_file_actions_t streams;
    ::posix_spawn_file_actions_init(&streams);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
      ::posix_spawn_file_actions_adddup2(&streams, ends[1], stream);
    // Slurm asks every process of a job to stop, but the last checkpoint is then still to be sent.
    sigset_t blocked;
    ::sigemptyset(&blocked);
    for (const int number : {SIGINT, SIGTERM, SIGUSR1}) ::sigaddset(&blocked, number);
    posix_spawnattr_t attributes;
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setsigmask(&attributes, &blocked);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    pid_t process = 0;
    const int error = ::posix_spawnp(&process, argv_[0], &streams, &attributes, argv_.data(),
                                     environment_.data());
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&streams);
    ::close(ends[1]);
    if (error == 0) return {process, ends[0]};
    ::close(ends[0]);
    errno = error;
    throw InputError(why_python_cannot_run());
  }

 private:
  std::vector<std::string> words_;
  std::string program_;
  std::vector<char*> argv_;
  std::vector<char*> environment_;
};

// Appends what arrives within `seconds`, and returns whether the other end has closed.
bool receive_for(int socket, double seconds, std::string& text) {
  const Stopwatch watch;
  std::array<char, 4096> block{};
  while (true) {
    const ssize_t size = ::recv(socket, block.data(), block.size(), MSG_DONTWAIT);
    if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR)) return true;
    if (size > 0) text.append(block.data(), static_cast<size_t>(size));
    const double left = seconds - watch.seconds();
    if (left <= 0) return false;
    pollfd waited{socket, POLLIN, 0};
    ::poll(&waited, 1, static_cast<int>(1000 * left) + 1);
  }
}

// The group's number cannot be given to another before its leader has been waited for.
void end_process_group(pid_t leader, int socket) {
  // A client may have started a service in a session of its own, which would go on retrying.
  ::kill(-leader, SIGSTOP);
  for (const pid_t process : descendants_of(leader)) ::kill(process, SIGKILL);
  ::kill(-leader, SIGKILL);
  ::close(socket);
  // A process that a hung file system holds does not die at once, and must not hold up the job.
  const Stopwatch watch;
  while (::waitpid(leader, nullptr, WNOHANG) == 0 && watch.seconds() < 1) ::usleep(2000);
}

}  // namespace

void check_tracker_clients(const std::vector<std::string>& trackers) {
  if (trackers.empty()) return;
  const auto [process, socket] = TrackingCommand({"--check"}, trackers).spawn();
  std::string answer;
  const bool answered = receive_for(socket, kClientCheckSeconds, answer);
  end_process_group(process, socket);
  if (!answered) fail("{} did not start in {} seconds", python_for_trackers(), kClientCheckSeconds);
  if (answer.ends_with("ready\n")) return;
  answer.erase(answer.find_last_not_of('\n') + 1);
  constexpr std::string_view kError = "error: ";
  if (const size_t start = answer.find(kError); start != std::string::npos)
    fail_input("log: {}", answer.substr(start + kError.size()));
  fail_input("log.{} needs Python 3.11 or later; name one in LOCKSTEP_PYTHON. {} says: {}",
             trackers.front(), python_for_trackers(), answer);
}

void become_tracker_follower(const fs::path& run, const std::vector<std::string>& trackers,
                             bool follow) {
  std::vector<std::string> arguments = {"--run=" + run.string()};
  if (follow) arguments.emplace_back("--follow");
  TrackingCommand command(arguments, trackers);
  command.replace_this_process();
  throw InputError(why_python_cannot_run());
}

TrackerFollower::TrackerFollower(const fs::path& run, const std::vector<std::string>& trackers)
    : run_(run) {
  try {
    const std::vector<std::string> arguments = {"--run=" + run.string(),
                                                fmt::format("--job={}", ::getpid())};
    std::tie(process_, socket_) = TrackingCommand(arguments, trackers).spawn();
  } catch (const Error& error) {
    log::warning("{}. The run goes on; `lockstep track {}` sends it", error.what(), run.string());
  }
}

TrackerFollower::~TrackerFollower() {
  if (socket_ < 0) return;
  ::shutdown(socket_, SHUT_WR);
  const bool ended = receive_for(socket_, kFollowerExitSeconds, unread_);
  end_process_group(process_, std::exchange(socket_, -1));
  relay_messages();
  if (!ended) {
    log::warning(
        "the trackers may lack the last steps; the next resume or `lockstep track {}` "
        "sends them",
        run_.string());
  }
}

void TrackerFollower::relay_messages() {
  const bool died = socket_ >= 0 && receive_for(socket_, 0, unread_);
  for (size_t end = unread_.find('\n'); end != std::string::npos; end = unread_.find('\n')) {
    const std::string_view line = std::string_view(unread_).substr(0, end);
    if (constexpr std::string_view kWarning = "warning: "; line.starts_with(kWarning)) {
      log::warning("{}", line.substr(kWarning.size()));
    } else {
      log::info("{}", line);
    }
    unread_.erase(0, end + 1);
  }
  if (!died) return;
  end_process_group(process_, std::exchange(socket_, -1));
  log::warning("the trackers' follower has ended. The run goes on; `lockstep track {}` sends it",
               run_.string());
}

}  // namespace lockstep
