#include "tools/check.h"

#include "cli/command.h"
#include "core/text.h"
#include "recipe/python_session.h"

namespace lockstep {

Command check_command() {
  auto request = std::make_shared<CheckRequest>();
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
        .value_if_bare = "preview"}},
      [request] {
        fmt::print("{}", printable(check_recipe(*request), true));
        return ExitCode::kFinished;
      },
      {},
      [request] { return needs_python(request->recipe, request->overrides); }};
}

}  // namespace lockstep
