#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <thread>

#include "core/files.h"

namespace lockstep {

/// Keeps a second job out of a run folder, since flock is unreliable on cluster file systems.
///
/// The file `lock` names the job, host and process, and a thread renews its time every two seconds.
/// A holder on this host that has died, or an earlier attempt of the same supervisor or Slurm job,
/// yields at once. One on another host is watched until it shows life or has been silent for
/// `stale_seconds`.
class RunLock {
 public:
  static constexpr double kStaleSeconds = 30;

  /// Throws an `InputError` that names a live holder.
  explicit RunLock(const fs::path& run, double stale_seconds = kStaleSeconds);
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;
  ~RunLock();

  /// Throws if another job took the folder while this one was frozen or cut off.
  void check_held() const;

 private:
  bool create() const;
  void beat(const std::stop_token& stop);

  fs::path file_;
  std::string text_;
  std::atomic<bool> lost_ = false;
  std::jthread heartbeat_;
};

/// Tells a run's lock from another program's file of that name.
bool is_run_lock(const fs::path& file);

/// Describes the job that is training the run, if its lock is being renewed. It never waits.
std::optional<std::string> live_job(const fs::path& run);

}  // namespace lockstep
