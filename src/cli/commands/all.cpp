#include "cli/command.h"

namespace lockstep {

// Each is defined in the file of its name.
Command pack_command();
Command inspect_command();
Command report_command();
Command track_command();
Command check_command();
Command train_command();
Command eval_command();
Command infer_command();
Command export_command();
Command replay_command();
Command list_command();
Command doctor_command();
Command completion_command();

std::vector<Command> all_commands() {
  return {pack_command(),      inspect_command(), check_command(),  train_command(),
          eval_command(),      infer_command(),   export_command(), replay_command(),
          report_command(),    track_command(),   list_command(),   doctor_command(),
          completion_command()};
}

}  // namespace lockstep
