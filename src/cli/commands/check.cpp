#include "tools/check.h"

#include "cli/command.h"
#include "comm/launch.h"
#include "core/text.h"
#include "recipe/python_session.h"
#include "tools/tune.h"

namespace lockstep {

Command check_command() {
  auto request = std::make_shared<CheckRequest>();
  auto tune = std::make_shared<std::optional<double>>();
  return {
      "check",
      "Finds, with no GPU, what would stop a run.",
      {{"recipe", &request->recipe, "A TOML file, a shipped recipe's name, or a run.", true},
       set_argument(&request->overrides),
       {"--ranks", &request->ranks, "How many ranks the run will have."},
       {"--no-files", &request->no_files,
        "Opens no store or weights; shapes come from the recipe."},
       {.name = "--preview",
        .target = &request->preview,
        .help =
            "Draws the first training samples into this folder (by default `preview`) or PNG file.",
        .value_if_bare = "preview"},
       {.name = "--tune",
        .target = tune.get(),
        .help = "Trains with other settings for about this many seconds (by default 60), and "
                "prints the fastest. Start it on the ranks and devices that the run will have.",
        .value_if_bare = "60"}},
      [request, tune] {
        if (*tune) {
          return run_on_ranks([&](Communicator& comm) {
            tune_recipe(*request, **tune, comm);
            return ExitCode::kFinished;
          });
        }
        fmt::print("{}", printable(check_recipe(*request), true));
        return ExitCode::kFinished;
      },
      {},
      [request] { return needs_python(request->recipe, request->overrides); }};
}

}  // namespace lockstep
