#include "cli/command.h"

namespace lockstep {

// Each is defined in the file of its name.
Command pack_command();
Command inspect_command();
Command check_command();
Command train_command();
Command infer_command();
Command export_command();
Command replay_command();
Command list_command();
Command doctor_command();

}  // namespace lockstep

int main(int argc, char** argv) {
  const std::vector<lockstep::Command> commands = {
      lockstep::pack_command(),   lockstep::inspect_command(), lockstep::check_command(),
      lockstep::train_command(),  lockstep::infer_command(),   lockstep::export_command(),
      lockstep::replay_command(), lockstep::list_command(),    lockstep::doctor_command(),
  };
  return lockstep::run_command_line(commands, argc, argv);
}
