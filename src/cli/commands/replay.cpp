#include "tools/replay.h"

#include "cli/command.h"
#include "comm/launch.h"
#include "recipe/python_session.h"
#include "run/own_files.h"

namespace lockstep {

Command replay_command() {
  auto request = std::make_shared<ReplayRequest>();
  return {
      "replay",
      "Reruns one step, and names the first value that is not finite.",
      {{"run", &request->run, "A run, which is left as it is, or one of its checkpoints.", true},
       {"--step", &request->step, "As the log counts: the first step is 1.", true},
       {"--out", &request->out,
        "Where that micro-batch is saved. By default replay-step-N.safetensors."},
       set_argument(&request->overrides)},
      [request] {
        return run_on_ranks([&](Communicator& comm) {
          if (request->out.empty())
            request->out = fmt::format("replay-step-{}.safetensors", request->step);
          check_may_replace_tensors(request->out, "items", "the state of a replay");
          return replay(*request, comm);
        });
      },
      {},
      [request] { return needs_python(request->run, request->overrides); }};
}

}  // namespace lockstep
