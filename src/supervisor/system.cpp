#include "supervisor/system.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <sstream>
#include <system_error>

#include "core/error.h"
#include "core/processes.h"

namespace lockstep::supervisor {
namespace {

std::string last_error() {
  return std::generic_category().message(errno);
}

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Words split_words(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

std::optional<std::string> find_program(const std::string& name) {
  std::istringstream folders(name.find('/') != std::string::npos ? ":" : variable("PATH"));
  for (std::string folder; !name.empty() && std::getline(folders, folder, ':');) {
    const std::filesystem::path file = std::filesystem::path(folder) / name;
    std::error_code unreadable;
    if (::access(file.c_str(), X_OK) == 0 && std::filesystem::is_regular_file(file, unreadable))
      return std::filesystem::absolute(file).lexically_normal();
  }
  return std::nullopt;
}

std::string own_program() {
  return std::filesystem::read_symlink("/proc/self/exe");
}

void write_error_stream(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(STDERR_FILENO, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd stream{.fd = STDERR_FILENO, .events = POLLOUT};
      ::poll(&stream, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

std::string without_controls(std::string text) {
  std::ranges::replace_if(text, [](unsigned char it) { return it < ' ' || it == 0x7f; }, '?');
  return text;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

Signals::Signals(std::initializer_list<int> numbers) {
  std::signal(SIGCHLD,
              SIG_DFL);  // While it is ignored, the exit codes of children are thrown away.
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGCHLD);
  for (const int number : numbers) {
    struct sigaction former{};
    ::sigaction(number, nullptr, &former);
    if (former.sa_handler != SIG_IGN || (number != SIGINT && number != SIGHUP))
      sigaddset(&set, number);
  }
  queue_ = Descriptor(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (queue_.number() < 0) fail("cannot watch for signals: {}", last_error());
  sigaddset(&set, SIGPIPE);
  ::sigprocmask(SIG_BLOCK, &set, nullptr);
}

std::vector<Signals::Signal> Signals::wait(double seconds, int readable) const {
  std::array<pollfd, 2> sources = {
      {{.fd = queue_.number(), .events = POLLIN}, {.fd = readable, .events = POLLIN}}};
  ::poll(sources.data(), sources.size(), static_cast<int>(std::ceil(1000 * seconds)));
  std::vector<Signal> signals;
  for (signalfd_siginfo info{}; ::read(queue_.number(), &info, sizeof info) > 0;) {
    if (info.ssi_signo == SIGCHLD) continue;
    signals.push_back({static_cast<int>(info.ssi_signo), static_cast<pid_t>(info.ssi_pid)});
  }
  return signals;
}

void become(const Command& command) {
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  for (const auto& [name, value] : command.variables) ::setenv(name.c_str(), value.c_str(), 1);
  Words words = command.words;
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  ::execvp(pointers[0], pointers.data());
  const std::string cause = last_error();
  write_error_stream(
      fmt::format("error: cannot run '{}': {}\n", without_controls(words[0]), cause));
  ::_exit(static_cast<int>(ExitCode::kBadInput));
}

Child::Child(const Command& command, Capture capture) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", last_error());
  stream_ = Descriptor(ends[0]);
  const Descriptor writer(ends[1]);
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  const pid_t parent = ::getpid();
  process_ = ::fork();
  if (process_ < 0) fail("cannot start {}: {}", command.words[0], last_error());
  if (process_ > 0) return;
  ::setsid();
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (::getppid() != parent) ::_exit(1);
  const int nothing = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  ::dup2(nothing, STDIN_FILENO);
  ::dup2(capture == Capture::kErrors ? writer.number() : nothing, STDERR_FILENO);
  if (capture == Capture::kOutput) ::dup2(writer.number(), STDOUT_FILENO);
  become(command);
}

std::string Child::read() {
  std::string bytes(size_t{1} << 16, '\0');
  const ssize_t size = stream() >= 0 ? ::read(stream(), bytes.data(), bytes.size()) : 0;
  if (size == 0) stream_ = Descriptor();
  bytes.resize(std::max<ssize_t>(size, 0));
  return bytes;
}

std::optional<int> Child::status() {
  if (int status = 0; !status_ && ::waitpid(process_, &status, WNOHANG) > 0) status_ = status;
  return status_;
}

void Child::send(int number) {
  if (!status()) ::kill(process_, number);
}

void Child::kill() {
  if (status()) return;
  send(SIGSTOP);  // It must start nothing new meanwhile.
  kill_descendants(process_);
  send(SIGKILL);
  for (const double end = steady_seconds() + 1; !status() && steady_seconds() < end;)
    ::usleep(1000);
}

std::string output_of(const Words& words) {
  Child child({words}, Child::Capture::kOutput);
  std::string output;
  for (const double end = steady_seconds() + 30; steady_seconds() < end;) {
    if (child.stream() < 0 && child.status()) return child.status() == 0 ? output : "";
    pollfd stream{.fd = child.stream(), .events = POLLIN};
    ::poll(&stream, 1, child.stream() < 0 ? 1 : 100);
    output += child.read();
  }
  return "";
}

bool kill_descendants(pid_t process) {
  for (const double end = steady_seconds() + 1; steady_seconds() < end; ::usleep(2000)) {
    const std::vector<pid_t> left = descendants_of(process);
    if (left.empty()) return true;
    for (const pid_t descendant : left) ::kill(descendant, SIGKILL);
  }
  return false;
}

void adopt_orphans() {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
}

}  // namespace lockstep::supervisor
