#pragma once

#include <chrono>
#include <vector>

#include "store/pack/plan.h"

/// What `pack` tells the user.
namespace lockstep {

/// Shows a progress line, often on a terminal, seldom in a log.
class PackProgress {
 public:
  /// With no `entries`, it counts the items that are being read into a spool.
  PackProgress(int64_t entries, std::string_view noun, const PackGroup& group);
  void advance(int64_t entries);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t total_;
  int64_t done_ = 0;
  std::string unit_;
  Clock::duration period_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

/// Throws the `InputError` that lists the source's sample rates. The first items of the ranges in
/// `differing` are known to have different rates.
[[noreturn]] void refuse_mixed_rates(const PackOptions& options, const Source& source,
                                     const std::vector<EntryRange>& differing);

/// Throws the `InputError` for a source that gave no item.
[[noreturn]] void refuse_no_items(const PackOptions& options, const Source& source,
                                  const Manifest& manifest);

/// Throws an `InputError` that lists the rejects, if they are more than allowed.
void check_reject_count(const PackOptions& options, const Manifest& manifest);

void report_rejects(const std::vector<Reject>& rejected);
void report_store(const PackOptions& options, const Manifest& manifest);

}  // namespace lockstep
