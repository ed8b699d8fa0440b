#pragma once

#include <cstdint>
#include <fstream>
#include <string>
#include <variant>
#include <vector>

#include "core/files.h"

namespace lockstep {

using MetricValue = std::variant<double, int64_t, std::string, std::vector<std::string>>;
using MetricFields = std::vector<std::pair<std::string, MetricValue>>;

/// Opens a file of lines. The stream is empty if there is no such file, and only then.
std::ifstream open_lines(const fs::path& file);

/// A run's metrics.jsonl. One process, and one thread at a time, writes it.
class MetricsFile {
 public:
  explicit MetricsFile(const fs::path& run) : file_(run / "metrics.jsonl") {}

  /// Appends one line, with the present time. A number that is not finite is written as null.
  void append(const std::string& kind, int64_t step, const MetricFields& fields) const;
  /// Moves what was written after `step` to metrics.discarded.jsonl and drops torn lines, so that a
  /// resumed run reads as one.
  void rewind_to(int64_t step) const;
  /// Makes the lines so far durable.
  void sync() const;

 private:
  fs::path file_;
};

}  // namespace lockstep
