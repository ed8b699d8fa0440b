#pragma once

#include <optional>
#include <string>

#include "core/files.h"
#include "train/run/clock.h"

namespace lockstep {

/// Has USR1, TERM and INT only set a flag, which `StopWatcher` reads at the end of a step.
void catch_stop_signals();

/// Tells one rank when the run should stop early. It decides nothing for the others.
class StopWatcher {
 public:
  /// The deadline is `time_limit` after the process started, or Slurm's end time if that is
  /// sooner. Only the `leader` watches the deadline and the run's STOP file.
  StopWatcher(const fs::path& run, std::optional<double> time_limit, bool leader);

  /// Why to stop now, or "". `reserve_seconds` is what going on for a step, then saving, would
  /// take.
  std::string reason(double reserve_seconds);

 private:
  fs::path stop_file_;
  bool leader_;
  std::optional<double> deadline_;
  std::optional<Stopwatch> since_look_;
};

}  // namespace lockstep
