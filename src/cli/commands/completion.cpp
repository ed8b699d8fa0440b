#include "cli/completion.h"

#include "cli/command.h"
#include "recipe/source.h"
#include "tools/reference.h"

namespace lockstep {

Command completion_command() {
  auto shell = std::make_shared<std::string>();
  return {
      "completion",
      "Prints a script that completes this command line in a shell.",
      {{"shell", shell.get(), "The shell that will read it.", true, {"bash", "zsh", "fish"}}},
      [shell] {
        const std::vector<std::string> recipes = shipped_recipe_names();
        std::vector<std::string> kinds = reference_kinds();
        kinds.emplace_back("recipes");
        const Suggestions suggestions = {{"recipe", recipes}, {"source", recipes}, {"kind", kinds}};
        fmt::print("{}", completion_script(*shell, program_name(), all_commands(), suggestions));
        return ExitCode::kFinished;
      }};
}

}  // namespace lockstep
