#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "core/files.h"

/// Experiment trackers are fed by a process of its own, python/lockstep/tracking.py, which reads
/// the run folder. It runs in the Python that LOCKSTEP_PYTHON names, or else in `python3`, and that
/// needs only the trackers' clients. Nothing here is collective.
namespace lockstep {

/// Throws an `InputError` unless that Python has the client of each tracker.
void check_tracker_clients(const std::vector<std::string>& trackers);

/// Replaces this process with one that sends `run` to `trackers`, or to those of its recipe if none
/// is named. With `follow`, it goes on until the run has finished.
[[noreturn]] void become_tracker_follower(const fs::path& run,
                                          const std::vector<std::string>& trackers, bool follow);

/// The follower of a job's run. Nothing here throws, and only the destructor waits.
class TrackerFollower {
 public:
  TrackerFollower(const fs::path& run, const std::vector<std::string>& trackers);
  TrackerFollower(const TrackerFollower&) = delete;
  TrackerFollower& operator=(const TrackerFollower&) = delete;
  /// Gives the follower a few seconds for the last lines, and then ends it.
  ~TrackerFollower();

  /// Logs what the follower has said since the last call.
  void relay_messages();

 private:
  fs::path run_;
  pid_t process_ = 0;
  int socket_ = -1;     // The follower's standard input and output, or -1 once it has ended.
  std::string unread_;  // The start of a line.
};

}  // namespace lockstep
