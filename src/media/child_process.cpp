#include "media/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr size_t kChildBlock = 64 << 10;

struct ChildPipe {
  ChildPipe() : ChildPipe(open_ends()) {}

  Descriptor reader;
  Descriptor writer;

 private:
  explicit ChildPipe(std::array<int, 2> ends)
      : reader(ends[0], "make a pipe"), writer(ends[1], "make a pipe") {}

  static std::array<int, 2> open_ends() {
    std::array<int, 2> ends{};
    return pipe2(ends.data(), O_CLOEXEC) == 0 ? ends : std::array{-1, -1};
  }
};

/// A child never outlives its owner.
class Child {
 public:
  /// `streams` become its standard input, output and error.
  Child(const fs::path& program, std::vector<std::string> arguments, std::array<int, 3> streams) {
    arguments.insert(arguments.begin(), program.string());
    std::vector<char*> words;
    for (std::string& argument : arguments) words.push_back(argument.data());
    words.push_back(nullptr);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int i = 0; i < 3; ++i) posix_spawn_file_actions_adddup2(&actions, streams[i], i);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    const int error = posix_spawn(&id_, words[0], &actions, &attributes, words.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (error == 0) return;
    errno = error;
    fail("cannot start {}: {}", program.string(), system_error_text());
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (id_ == 0) return;
    kill(-id_, SIGKILL);  // The group also holds what a wrapper script has started.
    while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  /// Returns its status if it has ended.
  std::optional<int> status() {
    int status = 0;
    const pid_t ended = waitpid(id_, &status, WNOHANG);
    if (ended == 0) return std::nullopt;
    id_ = 0;
    if (ended < 0) fail("cannot wait for a child process: {}", system_error_text());
    return status;
  }

 private:
  pid_t id_ = 0;
};

}  // namespace

Descriptor::Descriptor(int number, std::string_view purpose) : number_(number) {
  if (number < 0) fail("cannot {}: {}", purpose, system_error_text());
}

void Descriptor::close() {
  if (number_ >= 0) ::close(std::exchange(number_, -1));
}

std::optional<fs::path> find_program(std::string_view name) {
  const char* variable = std::getenv("PATH");
  for (std::string_view folders = variable != nullptr ? variable : ""; !folders.empty();) {
    const std::string_view folder = folders.substr(0, folders.find(':'));
    folders.remove_prefix(std::min(folder.size() + 1, folders.size()));
    fs::path file = fs::path(folder) / name;
    std::error_code error;
    if (!folder.empty() && fs::is_regular_file(file, error) && access(file.c_str(), X_OK) == 0) {
      return file;
    }
  }
  return std::nullopt;
}

ChildResult run_child(const fs::path& program, std::vector<std::string> arguments,
                      const Descriptor& input, std::chrono::milliseconds patience,
                      const std::function<void(std::string_view)>& take) {
  ChildPipe output;
  ChildPipe log;
  Child child(program, std::move(arguments), {input.get(), output.writer.get(), log.writer.get()});
  output.writer.close();
  log.writer.close();

  ChildResult result;
  std::array<pollfd, 2> pipes = {{{output.reader.get(), POLLIN, 0}, {log.reader.get(), POLLIN, 0}}};
  std::string block(kChildBlock, '\0');
  for (std::chrono::nanoseconds left = patience; left.count() > 0;) {
    const bool has_closed = pipes[0].fd < 0 && pipes[1].fd < 0;
    if (const std::optional<int> status = has_closed ? child.status() : std::nullopt) {
      result.exit_code = WIFEXITED(*status) ? WEXITSTATUS(*status) : 0;
      result.signal = WIFSIGNALED(*status) ? WTERMSIG(*status) : 0;
      return result;
    }
    // A turn is charged no more than its timeout, so a job that was suspended does not time out.
    const std::chrono::milliseconds turn(has_closed ? 1 : 100);
    const auto before = std::chrono::steady_clock::now();
    const int ready = poll(pipes.data(), pipes.size(), static_cast<int>(turn.count()));
    left -= std::min<std::chrono::nanoseconds>(std::chrono::steady_clock::now() - before, turn);
    for (pollfd& pipe : pipes) {
      if (ready <= 0 || pipe.revents == 0) continue;
      const ssize_t count = read(pipe.fd, block.data(), block.size());
      if (count < 0 && errno != EINTR) fail("cannot read a pipe: {}", system_error_text());
      if (count == 0) pipe.fd = -1;
      if (count <= 0) continue;
      const std::string_view bytes(block.data(), count);
      if (&pipe == pipes.data()) {
        take(bytes);
      } else {
        result.log += bytes.substr(0, kChildBlock - result.log.size());
      }
    }
  }
  result.timed_out = true;
  return result;
}

}  // namespace lockstep
