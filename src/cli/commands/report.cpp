#include "tools/report.h"

#include <memory>

#include "cli/command.h"

namespace lockstep {

Command report_command() {
  const auto request = std::make_shared<ReportRequest>();
  const auto runs = std::make_shared<std::vector<std::string>>();
  return {"report",
          "Writes one HTML page with the curves, results, samples and worst items of runs.",
          {{"runs", runs.get(), "The runs' folders.", true},
           {"--out", &request->out, "The HTML file to write.", true},
           {"--media-mb", &request->media_megabytes,
            "The megabytes that pictures and sounds may add to the page; by default 20."}},
          [request, runs] {
            request->runs.assign(runs->begin(), runs->end());
            write_report(*request);
            return ExitCode::kFinished;
          }};
}

}  // namespace lockstep
