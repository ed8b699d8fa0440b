#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "core/files.h"
#include "run/clock.h"

/// Where a run's wall time went. The record is RUN/goodput.jsonl, which a resume never cuts back.
/// Each line has the totals of one start of the ranks, so a kill loses only the latest moments.
namespace lockstep {

/// Writes the record of one start of the ranks. It is not collective, and it never throws: a run
/// must not fail for its bookkeeping.
class GoodputLog {
 public:
  enum class Work : uint8_t { kSaving, kValidation };

  /// Books the time for which it lives. Timers must not be nested.
  class Timer {
   public:
    explicit Timer(double& total) : total_(total) {}
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer() { total_ += watch_.seconds(); }

   private:
    double& total_;
    Stopwatch watch_;
  };

  /// Make it when start-up is over. `began` is the Unix time at which this process began the job;
  /// a supervisor's time of launch replaces it. With an empty `run`, nothing is written.
  GoodputLog(const fs::path& run, int64_t first_step, double began);

  /// Time that no timer books counts as training.
  [[nodiscard]] Timer time(Work work) {
    return Timer(work == Work::kSaving ? saving_ : validation_);
  }
  /// Call it after each step. It writes often enough to place a failure within 1% of the time.
  void step_done(int64_t step);
  /// Call it after the last save of a run that finishes or stops in good order.
  void end(int64_t step);

 private:
  void write(int64_t step, bool ended);

  fs::path file_;
  nlohmann::ordered_json identity_;  // The fields that all lines of this start share.
  Stopwatch since_start_up_;
  double saving_ = 0;
  double validation_ = 0;
  double next_write_ = 0;
};

/// All times are seconds of the jobs' wall time. A wait between two jobs is no part of it.
struct Goodput {
  /// How often the ranks were started again after a failure, by a supervisor or by a new job.
  int64_t restarts = 0;
  /// The step at which the record begins, which is 0 unless the run is older or has a parent.
  int64_t since_step = 0;
  double kept = 0;
  double start_up = 0;
  double repeated_steps = 0;
  double failures = 0;  ///< From the last step before a failure to the next launch that trained.
  double saving = 0;
  double validation = 0;

  double lost() const { return start_up + repeated_steps + failures + saving + validation; }
  double wall() const { return kept + lost(); }
  double share() const { return wall() > 0 ? kept / wall() : 0; }
};

/// Returns nothing for a run with no record. Steps after `last_kept_step` count as lost: give the
/// newest checkpoint's step for a run that no job is training, and nothing for a live one.
std::optional<Goodput> read_goodput(const fs::path& run, std::optional<int64_t> last_kept_step);

/// Gives `goodput`, `restarts` and `wall_time` for `inspect --json`; each is null with no record.
nlohmann::ordered_json goodput_fields(const std::optional<Goodput>& goodput);

/// Puts the `goodput_fields` of a record into words, such as "97.1% of 3h05m, with 2 restarts;
/// lost: start-up 12s, saving 4m10s".
std::string describe_goodput(const nlohmann::ordered_json& fields);

}  // namespace lockstep
