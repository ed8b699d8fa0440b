#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace lockstep {

/// Owns a file descriptor.
class Descriptor {
 public:
  /// A negative number, which is a failed system call's, is an `Error` that names `purpose`.
  Descriptor(int number, std::string_view purpose);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  int get() const { return number_; }
  void close();

 private:
  int number_;
};

/// Looks in the folders that PATH names. An empty entry does not stand for the working folder.
std::optional<fs::path> find_program(std::string_view name);

struct ChildResult {
  bool timed_out = false;
  int exit_code = 0;
  int signal = 0;   ///< The signal that ended it, or 0.
  std::string log;  ///< The first 64 kB of its standard error.
};

/// Runs a program, with no shell, on `input` as its standard input, and hands its standard output
/// to `take` as it comes. It is killed if `take` throws, or once it has been waited on for
/// `patience` in all. It has its own process group, so Ctrl-C does not reach it. Any thread may
/// call this.
ChildResult run_child(const fs::path& program, std::vector<std::string> arguments,
                      const Descriptor& input, std::chrono::milliseconds patience,
                      const std::function<void(std::string_view)>& take);

}  // namespace lockstep
