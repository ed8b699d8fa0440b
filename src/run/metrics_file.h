#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/files.h"

namespace lockstep {

using MetricValue = std::variant<double, int64_t, std::string, std::vector<std::string>>;
using MetricFields = std::vector<std::pair<std::string, MetricValue>>;

/// Takes a line's offset and its text, with the newline if it has one, and returns whether to go
/// on.
using LineVisitor = std::function<bool(uint64_t, std::string_view)>;

/// Visits the lines from `offset` on. A missing file has none.
void read_lines(const fs::path& file, uint64_t offset, const LineVisitor& visit);
/// Visits the lines from the last to the first, and reads little more than it visits.
void read_lines_backward(const fs::path& file, const LineVisitor& visit);

/// A run's metrics.jsonl. One process, and one thread at a time, writes it.
class MetricsFile {
 public:
  explicit MetricsFile(const fs::path& run) : file_(run / "metrics.jsonl") {}

  /// Appends one line, with the present time. A number that is not finite is written as null.
  void append(const std::string& kind, int64_t step, const MetricFields& fields) const;
  /// Moves what was written after `step` to metrics.discarded.jsonl and drops torn lines, so that a
  /// resumed run reads as one. `step` is a checkpoint's, so no line up to it follows a later one,
  /// and only the end of the file is read. With `keeps_events`, the next step loses only its
  /// figures.
  void rewind_to(int64_t step, bool keeps_events = false) const;
  /// Makes the lines so far durable.
  void sync() const;

 private:
  fs::path file_;
};

}  // namespace lockstep
