#include "infer/infer.h"

#include "cli/command.h"
#include "comm/launch.h"
#include "recipe/python_session.h"

namespace lockstep {

Command infer_command() {
  auto request = std::make_shared<InferRequest>();
  return {
      "infer",
      "Runs one of a recipe's tasks on files, folders or stores.",
      {{"source", &request->source,
        "A run, RUN@best, RUN@STEP, a checkpoint, or a recipe with weights.", true},
       {"task", &request->task,
        "One of its [infer] tables. By default the one that says default = true."},
       {"--input", &request->inputs, "KEY=PATH, a file, a folder or a store. May be repeated."},
       {"--out", &request->out, "Results go to OUT/OUTPUT/ under each input's name.", true},
       set_argument(&request->overrides),
       {"--seed", &request->seed, "The noise follows from this and the input's name."},
       {"--count", &request->count, "How many results to draw, for each input if there are any."},
       {"--ema", &request->ema, "Uses the averaged weights. By default those that were validated."},
       {"--raw", &request->raw, "Uses the raw weights."},
       {"--window", &request->window,
        "Cuts long inputs into windows of this many samples, pixels or frames, or of a time such "
        "as 10s. 0 takes them whole."},
       {"--overlap", &request->overlap, "What neighbouring windows share. By default a quarter."},
       {"--align", &request->align, "Windows start at multiples of this: the network's stride."},
       {"--overwrite", &request->overwrite, "Makes even the results that are already there."}},
      [request] {
        if (!launched_on_several_ranks()) return infer(*request, nullptr);
        return run_on_ranks([&](Communicator& comm) { return infer(*request, &comm); });
      },
      {},
      [request] { return needs_python(request->source, request->overrides); }};
}

}  // namespace lockstep
