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
    bool optimizer = false;
    std::string phase;
  };
  auto request = std::make_shared<Request>();
  return {"export",
          "Writes a network's weights as safetensors, under PyTorch's key names.",
          {{"run", &request->run, "A run, RUN@best, RUN@STEP or a checkpoint.", true},
           {"--network", &request->network, "Needed if the run has several."},
           {"--out", &request->out,
            "The file to write, or a folder for the model's own library. It may replace only an "
            "export.",
            true},
           {"--ema", &request->ema,
            "Writes the averaged weights. By default those that were validated."},
           {"--raw", &request->raw, "Writes the raw weights."},
           {"--optimizer", &request->optimizer,
            "Writes the optimiser's state instead, for `lockstep.load_optimizer`."},
           {"--phase", &request->phase, "Whose optimiser, if several phases train."}},
          [request] {
            if (request->ema && request->raw) fail_input("--ema and --raw exclude each other");
            if (request->optimizer) {
              if (request->ema || request->raw || !request->network.empty())
                fail_input("--optimizer takes --phase, and not --network, --ema or --raw");
              export_optimizer(request->run, request->phase, request->out);
              return ExitCode::kFinished;
            }
            if (!request->phase.empty()) fail_input("--phase goes with --optimizer");
            export_network(
                request->run, request->network,
                request->ema || request->raw ? std::optional(request->ema) : std::nullopt,
                request->out);
            return ExitCode::kFinished;
          }};
}

}  // namespace lockstep
