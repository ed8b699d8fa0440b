#include "cli/command.h"

namespace lockstep {

// Each is defined in the file of its name.
Command pack_command();
Command inspect_command();

}  // namespace lockstep

int main(int argc, char** argv) {
  const std::vector<lockstep::Command> commands = {
      lockstep::pack_command(),
      lockstep::inspect_command(),
  };
  return lockstep::run_command_line(commands, argc, argv);
}
