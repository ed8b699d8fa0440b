#include "cli/command.h"

namespace lockstep {

// Each is defined in the file of its name.

}  // namespace lockstep

int main(int argc, char** argv) {
  const std::vector<lockstep::Command> commands = {};
  return lockstep::run_command_line(commands, argc, argv);
}
