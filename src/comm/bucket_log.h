#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace lockstep {

/// Where LOCKSTEP_BUCKET_LOG names a file, rank 0 appends a line of JSON to it for each step of
/// each reducer; docs/communication.md has the fields. Otherwise every call does nothing.
class BucketLog {
 public:
  explicit BucketLog(int rank);

  /// A later backward pass of the step replaces the record of an earlier one.
  void begin_pass();
  void launched(int64_t bytes);
  void end_pass();
  void end_step();

 private:
  double seconds() const;

  std::string file_;
  std::chrono::steady_clock::time_point began_;
  double backward_seconds_ = 0;
  std::string buckets_;
};

}  // namespace lockstep
