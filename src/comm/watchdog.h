#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/error.h"

namespace lockstep {

// Note [failure detection]. A healthy job sends nothing. A rank that throws, or waits past the
// timeout, sends an alarm to all others, and each watchdog answers with its rank's status: failed,
// waiting or busy. Once nobody is busy, or after a moment, the lowest rank that answered prints one
// diagnosis and sends its exit code to all. So a rank that hangs is the one still busy, and one
// that is stopped or cut off is the one that did not answer. A dead process on the same host is
// seen directly, and a supervisor tells of any other by USR2. A rank whose GPU stalls counts as
// waiting, and says whether it is in a collective.

/// One rank of the job, as the watchdog knows it.
struct Member {
  std::string host;
  int process = 0;  ///< Its process id, or 0 where this process cannot see it.
};

/// Thrown by a wait once the job has failed, and its diagnosis has been printed.
class JobEnded : public std::exception {
 public:
  const char* what() const noexcept override { return "the job has failed"; }
};

/// Ends every rank when one fails; see Note [failure detection]. Its thread never calls MPI, so
/// it keeps its deadlines even if MPI hangs. Every method may be called from any thread.
class Watchdog {
 public:
  /// Queues bytes for the watchdogs of all other ranks, and does not block.
  using Send = std::function<void(const std::string&)>;

  Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Until this call the process is watched alone, so that starting MPI has a deadline too.
  void join(int rank, std::vector<Member> members, Send send);
  void receive(int from, const std::string& bytes);

  void set_timeout(double seconds) { timeout_ = seconds; }
  void set_activity(std::string activity);
  /// After a failure with code 1, ranks have this much longer to unwind, so that they can save.
  void set_grace(double seconds) { grace_ = seconds; }
  /// The job's exit code, once its failure has been diagnosed.
  std::optional<ExitCode> failure();

  /// Marks a wait, to which the timeout applies. They may nest.
  class Waiting {
   public:
    explicit Waiting(Watchdog& watchdog) : watchdog_(watchdog) {
      ++watchdog_.waits_begun_;
      ++watchdog_.waits_open_;
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { --watchdog_.waits_open_; }

   private:
    Watchdog& watchdog_;
  };
  /// While the device is watched, the timeout also applies between calls of `device_advanced`.
  void watch_device(bool watched) { device_watched_ = watched; }
  void device_advanced() { ++device_advances_; }
  /// Says whether the device has reached a collective that has yet to end.
  void set_in_collective(bool inside) { in_collective_ = inside; }

  /// Throws `JobEnded` if the job has failed, once the diagnosis has been printed.
  void check();

  /// Whether ranks are about to exit without ending MPI, which must then not be called: it would
  /// take a closed connection for a new failure, and abort with a code of its own.
  bool leaving() const { return leaving_; }

  /// Reports this rank's failure.
  void fail(const std::exception& error);
  /// A rank calls this when it has unwound after a failure. It returns the job's exit code once all
  /// ranks have unwound; if they do not, the process exits with that code instead.
  ExitCode await_others();
  /// Nothing more is sent. If the watchdog is not destroyed soon, the process exits with `code`.
  void close(ExitCode code);

 private:
  enum class Status : char { kSilent, kBusy, kWaiting, kTimedOut, kFailed, kDiagnosis, kUnwound };
  enum class DeviceState : char { kAdvancing, kHung, kInCollective };
  struct Answer {
    Status status = Status::kSilent;
    ExitCode code = ExitCode::kFailed;
    std::string activity;
    std::string message;
    DeviceState device = DeviceState::kAdvancing;
  };

  void watch();
  void find_dead();
  void detect_failure();
  void announce(const Answer& answer);
  void record(int rank, const Answer& answer);
  bool my_turn_to_report() const;
  void report();
  std::vector<int> suspects() const;
  bool must_exit() const;
  std::string describe_failure(int rank) const;
  std::string describe_stall() const;
  std::string name_ranks(const std::vector<int>& ranks) const;
  template <class State>  // `State` is `Status` or `DeviceState`.
  std::vector<int> ranks_with(State state) const;
  double seconds_without_device_progress();

  std::atomic<double> timeout_ = 600;
  std::atomic<double> grace_ = 0;
  std::atomic<uint64_t> waits_begun_ = 0;
  std::atomic<int> waits_open_ = 0;
  std::atomic<bool> device_watched_ = false;
  std::atomic<uint64_t> device_advances_ = 0;
  std::atomic<bool> in_collective_ = false;
  std::atomic<bool> failing_ = false;
  std::atomic<bool> leaving_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  int rank_ = 0;
  std::vector<Member> members_;
  Send send_;
  std::string activity_;
  std::vector<Answer> answers_;
  std::vector<int> dead_;
  std::vector<bool> unwound_;
  std::optional<ExitCode> diagnosis_;
  bool stopping_ = false;

  // Times are on a clock that stands still while the process is suspended.
  double now_ = 0;
  uint64_t seen_waits_begun_ = 0;
  double wait_began_ = 0;
  uint64_t seen_device_advances_ = 0;
  double device_advanced_at_ = 0;
  std::optional<double> alarm_began_;
  std::optional<double> death_seen_;
  double diagnosed_at_ = 0;
  bool has_lost_rank_ = false;  // Some rank will never unwind.
  double exit_at_ = 0;
  bool closed_ = false;

  std::thread thread_;
};

}  // namespace lockstep
