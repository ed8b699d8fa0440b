#pragma once

#include <cstdint>
#include <string_view>

#include "core/files.h"
#include "run/metrics_file.h"

namespace lockstep {

/// A run's tensorboard/ folder, which mirrors its metrics.jsonl and samples/. One thread writes it.
///
/// Each job of a run adds one event file, and steps never fall from one record to the next. Old
/// files are only ever shortened: a TensorBoard that is watching holds an offset into them, and its
/// Python reader never gets past a file that has vanished.
///
/// Nothing here throws. After a failure there is one warning and nothing more is written, so the
/// files have no gap, and the next job adds what they lack.
class TensorBoard {
 public:
  /// Resumes after `step`, to which metrics.jsonl has been rewound: cuts off later and torn
  /// records, and adds what the run folder has up to that step and the event files do not. Where
  /// they lack little, only the ends of the files are read.
  TensorBoard(const fs::path& run, int64_t step);

  /// Logs the fields that are numbers.
  void add_metrics(int64_t step, const MetricFields& fields);
  /// `name` is the file's path below samples/. Pictures and audio are logged; arrays are not.
  void add_sample(const fs::path& name, std::string_view bytes);

 private:
  void append(std::string_view records);
  void give_up(const std::exception& error);

  fs::path file_;  // This job's event file, or empty after a failure.
};

}  // namespace lockstep
