#include "tools/export.h"

#include "cli/command.h"

namespace lockstep {

Command export_command() {
  struct Request {
    fs::path run;
    std::string network;
    fs::path out;
    bool ema = false;
    bool raw = false;
  };
  auto request = std::make_shared<Request>();
  return {"export",
          "Writes a network's weights as safetensors, under PyTorch's key names.",
          {{"run", &request->run, "A run, RUN@best, RUN@STEP or a checkpoint.", true},
           {"--network", &request->network, "Needed if the run has several."},
           {"--out", &request->out, "The file to write. It may replace only an export.", true},
           {"--ema", &request->ema,
            "Writes the averaged weights. By default those that were validated."},
           {"--raw", &request->raw, "Writes the raw weights."}},
          [request] {
            if (request->ema && request->raw) fail_input("--ema and --raw exclude each other");
            export_network(
                request->run, request->network,
                request->ema || request->raw ? std::optional(request->ema) : std::nullopt,
                request->out);
            return ExitCode::kFinished;
          }};
}

}  // namespace lockstep
