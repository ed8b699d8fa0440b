#pragma once

#include <exception>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "engine/engine.h"
#include "run/clock.h"
#include "run/metrics_file.h"
#include "run/tensorboard.h"
#include "train/trackers.h"

namespace lockstep {

/// Where one rank's time went in some steps.
struct StepTimes {
  double seconds = 0;
  double waiting_for_data = 0;
  double waiting_for_ranks = 0;

  void operator+=(const StepTimes& more) {
    seconds += more.seconds;
    waiting_for_data += more.waiting_for_data;
    waiting_for_ranks += more.waiting_for_ranks;
  }
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(StepTimes, seconds, waiting_for_data, waiting_for_ranks)
};

/// Collective. Throws an `InputError` if rank 0 lacks the client of a tracker that it is to feed.
void check_trackers(const Recipe& recipe, Communicator& comm);

/// Tells the user, metrics.jsonl, TensorBoard and the trackers how the run is going.
class Reporter {
 public:
  /// `file` is null on every rank but the one that writes.
  Reporter(const Recipe& recipe, Communicator& comm, const MetricsFile* file)
      : recipe_(recipe), comm_(comm), file_(file) {}

  /// Opens the logs of a run that goes on after `step`. Only the writing rank calls it.
  void begin(const fs::path& run, int64_t step);

  /// Collective. When a line is due, takes its means out of `progress.unlogged`.
  void steps_done(Progress& progress, const StepResult& result, const StepTimes& times);
  /// Writes the line of a step that a survivor saved unlogged. It has no speeds.
  void log_rescued_step(Progress& progress);
  void validated(int64_t step, const std::map<std::string, double>& metrics);
  /// Takes each file's bytes by its path below samples/. Only the writing rank calls it.
  void save_samples(const std::map<fs::path, std::string>& files);
  /// Keeps the JSON record of a validation's worst items, if there is one. Any rank may call it.
  void save_worst_items(int64_t step, const std::string& json);
  void event(int64_t step, const std::string& name, MetricFields fields = {});

  /// A write that fails does not throw, so that the run can save first. This throws its failure.
  void check_writes() const;

 private:
  void record(const std::string& kind, int64_t step, const MetricFields& fields);
  MetricFields take_means(Progress& progress);
  void report_skip(const Skip& skip);
  MetricFields gather_speed() const;
  void show_progress(const Progress& progress);

  const Recipe& recipe_;
  Communicator& comm_;
  const MetricsFile* file_;
  fs::path run_;
  std::optional<TensorBoard> board_;
  std::optional<TrackerFollower> follower_;
  std::exception_ptr failed_write_;
  std::map<std::string, double> rates_;
  std::set<std::string> warned_;  // The counts of non-finite values that have been above 0.
  StepTimes times_;               // The times since the last logged line.
  int64_t steps_ = 0;
  Stopwatch since_start_;
  int64_t steps_since_shown_ = 0;
  std::optional<Stopwatch> since_shown_;
};

}  // namespace lockstep
