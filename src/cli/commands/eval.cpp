#include "tools/eval.h"

#include <cstdio>

#include "cli/command.h"
#include "comm/launch.h"
#include "recipe/python_session.h"

namespace lockstep {

Command eval_command() {
  auto request = std::make_shared<EvalRequest>();
  auto as_json = std::make_shared<bool>(false);
  return {"eval",
          "Measures a run's weights on its validation data or on any store.",
          {{"source", &request->source,
            "A run, RUN@best, RUN@STEP, a checkpoint, or a recipe with weights.", true},
           {"--data", &request->data,
            "KEY=STORE evaluates all of this store as that data table. May be repeated."},
           {"--json", as_json.get(), "Prints the results as JSON."},
           {"--predictions", &request->predictions,
            "Writes each item's prediction, target and score to this .csv, .tsv or .jsonl file."},
           set_argument(&request->overrides),
           {"--ema", &request->weights.ema,
            "Uses the averaged weights. By default those that were validated."},
           {"--raw", &request->weights.raw, "Uses the raw weights."},
           {"--resamples", &request->resamples,
            "For the bootstrap's intervals, or 0 for none. By default 1,000, or fewer if they are "
            "costly."}},
          [request, as_json] {
            return run_on_ranks([&](Communicator& comm) {
              const Evaluation found = evaluate(*request, comm);
              if (comm.rank() == 0) {
                fmt::print("{}", *as_json ? found.json + '\n' : evaluation_text(found));
                std::fflush(stdout);
              }
              return ExitCode::kFinished;
            });
          },
          {},
          [request] { return needs_python(request->source, request->overrides); }};
}

}  // namespace lockstep
