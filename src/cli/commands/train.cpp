#include "train/train.h"

#include "cli/command.h"
#include "comm/launch.h"
#include "recipe/python_session.h"
#include "run/stop.h"

namespace lockstep {

Command train_command() {
  auto request = std::make_shared<TrainRequest>();
  return {"train",
          "Trains a recipe. The same command again resumes the run.",
          {{"recipe", &request->recipe,
            "A TOML file or a shipped recipe's name. By default the run's own."},
           {"--run", &request->run, "The run's folder.", true},
           set_argument(&request->overrides),
           {"--stop-at", &request->stop_at,
            "Saves and exits with code 75 once this many steps are done."},
           {"--from", &request->from,
            "Starts a new run from the whole state of this run or checkpoint."},
           {"--accept-changes", &request->accept_changes,
            "Resumes with changed rates, weights and the like."},
           {"--profile", &request->profile,
            "A:B writes a trace of those steps, for Perfetto, to RUN/profile."}},
          [request] {
            catch_stop_signals();
            return run_on_ranks([&](Communicator& comm) { return train(*request, comm); });
          },
          {},
          [request] {
            if (!request->recipe.empty()) return needs_python(request->recipe, request->overrides);
            return needs_python(request->run, request->overrides) ||
                   needs_python(request->from, request->overrides);
          }};
}

}  // namespace lockstep
