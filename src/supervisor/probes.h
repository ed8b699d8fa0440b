#pragma once

#include <list>
#include <memory>
#include <string>

#include "supervisor/hosts.h"
#include "supervisor/launch_commands.h"
#include "supervisor/system.h"

namespace lockstep::supervisor {

/// Asks hosts whether they answer, by having the launcher start a process on each. An answer makes
/// a host usable and gives its own name. No answer makes it lost.
class Probes {
 public:
  /// With the word of a `supervisor`, the probes also kill the ranks that it has left on a host.
  explicit Probes(LaunchCommands& commands, std::string supervisor = "-")
      : commands_(commands), supervisor_(std::move(supervisor)) {}

  /// The host must outlive this object.
  void ask(Host& host, double seconds);
  /// Does what can be done without waiting, and returns whether every host has had its time.
  bool advance();

 private:
  struct Probe {
    Host* host = nullptr;
    double seconds = 0;
    double began = 0;
    std::unique_ptr<Child> child;
    std::string output;
  };
  bool is_over(Probe& probe);

  LaunchCommands& commands_;
  std::string supervisor_;
  std::list<Probe> open_;
};

}  // namespace lockstep::supervisor
