#pragma once

#include <vector>

#include "core/files.h"

namespace lockstep {

struct ReportRequest {
  std::vector<fs::path> runs;
  fs::path out;
  double media_megabytes = 20;  ///< What the pictures and sounds of all runs may add to the page.
};

/// Writes one HTML page about the runs, which needs no other file. It replaces only an earlier
/// report, changes no run, and runs no recipe's code. Throws `InputError`.
void write_report(const ReportRequest& request);

}  // namespace lockstep
