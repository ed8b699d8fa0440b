#pragma once

#include <sys/types.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

/// What the supervisor needs of the operating system. It has one thread, and so have its wardens.
namespace lockstep::supervisor {

using Words = std::vector<std::string>;

/// Returns seconds that only ever grow, from no particular start.
double steady_seconds();

/// Returns an environment variable, or "" if it is not set.
std::string variable(const char* name);
/// Splits at white space.
Words split_words(const std::string& text);
/// Returns the number that is the whole of `text`, if it is one.
std::optional<int64_t> parse_integer(std::string_view text);

/// Finds an executable file as a shell does, and returns its absolute path with its links kept.
std::optional<std::string> find_program(const std::string& name);
/// Returns the absolute path of this program.
std::string own_program();

/// Writes to standard error, with one call where the system allows. A closed pipe is ignored.
void write_error_stream(std::string_view text);
/// Replaces control characters, so that a user's text cannot drive a terminal or forge a line.
std::string without_controls(std::string text);

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_ = -1;
};

/// Takes signals, and the ends of children, as events instead of interruptions. It leaves out INT
/// and HUP where the process was started with them ignored, as under nohup.
class Signals {
 public:
  struct Signal {
    int number = 0;
    pid_t sender = 0;
  };

  explicit Signals(std::initializer_list<int> numbers);

  /// Returns the signals that have come, as soon as there is one, a child has ended, `readable` has
  /// input, or the time is up.
  std::vector<Signal> wait(double seconds, int readable = -1) const;

 private:
  Descriptor queue_;
};

struct Command {
  Words words;
  std::vector<std::pair<std::string, std::string>> variables;
};

/// In a forked child: unblocks all signals and becomes the command. If it cannot, it says why and
/// exits with 2.
[[noreturn]] void become(const Command& command);

/// A child in a session of its own, out of reach of the terminal's Ctrl-C. It gets TERM if this
/// process dies, and is killed with all its descendants if it still runs when it is destroyed.
class Child {
 public:
  enum class Capture : uint8_t { kErrors, kOutput };

  /// With `kErrors` the child shares our standard output. With `kOutput` its errors are dropped.
  Child(const Command& command, Capture capture);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { kill(); }

  /// Returns the descriptor to wait on, or -1 once the captured stream has ended.
  int stream() const { return stream_.number(); }
  /// Returns some of what has been written so far. It never waits.
  std::string read();
  /// Returns the status of `waitpid`, once the child has ended. It never waits.
  std::optional<int> status();
  void send(int number);
  void kill();

 private:
  pid_t process_ = 0;
  Descriptor stream_;
  std::optional<int> status_;
};

/// Returns what a command prints, or "" if it fails or takes longer than half a minute.
std::string output_of(const Words& words);

/// Kills the processes below one, stopped ones too. Returns whether all have ended within a second.
bool kill_descendants(pid_t process);
/// Makes this process the parent of its descendants' orphans, so that none can get out of sight.
void adopt_orphans();

}  // namespace lockstep::supervisor
