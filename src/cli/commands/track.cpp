#include <memory>

#include "cli/command.h"
#include "run/folder.h"
#include "train/trackers.h"

namespace lockstep {
namespace {

struct TrackArguments {
  fs::path run;
  std::vector<std::string> trackers;
  bool follow = false;
};

}  // namespace

Command track_command() {
  const auto arguments = std::make_shared<TrackArguments>();
  return {"track",
          "Sends MLflow or Weights & Biases what it lacks of a run.",
          {{"run", &arguments->run, "The run's folder.", true},
           {"--to",
            &arguments->trackers,
            "A tracker; by default those of the recipe's [log] table. May be repeated.",
            false,
            {"mlflow", "wandb"}},
           {"--follow", &arguments->follow, "Goes on sending until the run finishes or diverges."}},
          [arguments]() -> ExitCode {
            if (!is_run_folder(arguments->run))
              fail_input("{} is not the folder of a run", arguments->run.string());
            become_tracker_follower(arguments->run, arguments->trackers, arguments->follow);
          }};
}

}  // namespace lockstep
