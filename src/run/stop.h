#pragma once

#include <csignal>
#include <map>
#include <optional>
#include <string>

#include "core/files.h"
#include "run/clock.h"

namespace lockstep {

/// Has USR1, TERM and INT only set a flag, which `StopWatcher` reads at the end of a step.
void catch_stop_signals();

/// The Unix time at which the process started, or its `StopScope` did.
double job_began();

/// Lets a process go on after a run. While it lives the stop signals are caught, and the time limit
/// counts from when it was made.
class StopScope {
 public:
  StopScope();
  StopScope(const StopScope&) = delete;
  StopScope& operator=(const StopScope&) = delete;
  ~StopScope();

 private:
  std::map<int, struct sigaction> former_;
};

/// Gives a run under mpirun the time to save. A process may have only one at a time.
///
/// On Ctrl-C or TERM, Open MPI's launcher sends its ranks TERM and a quarter of a second later
/// KILL, and no setting lengthens that. So while this object lives, a rank that gets TERM suspends
/// the launcher, which goes on when the object is destroyed, when the rank dies, or when the time
/// is up. Under any other launcher this does nothing.
class LauncherPause {
 public:
  /// Call `catch_stop_signals` first.
  LauncherPause();
  LauncherPause(const LauncherPause&) = delete;
  LauncherPause& operator=(const LauncherPause&) = delete;
  ~LauncherPause();

  /// A pause may last this long from now, or from its start. The launcher also sends TERM when it
  /// has lost a rank.
  static void allow(double seconds);
};

/// Tells one rank when the run should stop early. It decides nothing for the others.
class StopWatcher {
 public:
  /// The deadline is `time_limit` after the process started, or Slurm's end time if that is
  /// sooner. Only the root rank watches the deadline and the run's STOP file.
  StopWatcher(const fs::path& run, std::optional<double> time_limit, bool is_root);

  /// Says why to stop now, or returns "". `reserve_seconds` is the time for one step and a save.
  std::string reason(double reserve_seconds);

 private:
  fs::path stop_file_;
  bool is_root_;
  std::optional<double> deadline_;
  std::optional<Stopwatch> since_look_;
};

}  // namespace lockstep
