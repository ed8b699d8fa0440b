#include "cli/command.h"
#include "tools/reference.h"

namespace lockstep {

Command list_command() {
  struct Request {
    std::string kind;
    std::string name;
    bool markdown = false;
  };
  auto request = std::make_shared<Request>();
  return {"list",
          "Shows what can be named in a recipe, with its options.",
          {{"kind", &request->kind,
            "recipes, keys, augmentations, networks, injectors, losses, metrics, optimizers, "
            "schedules or scalars."},
           {"name", &request->name, "Just this one of them."},
           {"--markdown", &request->markdown, "Writes the kind's page of docs/reference."}},
          [request] {
            if (request->markdown && request->kind.empty())
              fail_input("--markdown needs a kind, such as losses");
            fmt::print("{}", request->kind.empty()
                                 ? reference_overview()
                                 : reference(request->kind, request->name, request->markdown));
            return ExitCode::kFinished;
          }};
}

}  // namespace lockstep
