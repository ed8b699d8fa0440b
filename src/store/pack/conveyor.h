#pragma once

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "store/pack/convert.h"

namespace lockstep {

/// Converts batches of entries on threads of its own, a bounded way ahead, and hands them over in
/// order. So neither the results nor the first error depend on the number of threads.
class Conveyor {
 public:
  Conveyor(const PackOptions& options, const Source& source, std::vector<EntryRange> batches);
  Conveyor(const Conveyor&) = delete;
  Conveyor& operator=(const Conveyor&) = delete;
  ~Conveyor();

  /// The next batch; throws what converting it threw. For one thread.
  std::vector<Converted> next();

 private:
  struct Batch {
    std::vector<Converted> entries;
    std::exception_ptr failure;
  };

  void work(Converter converter, const std::stop_token& stop);

  std::vector<EntryRange> batches_;
  size_t lead_;
  std::mutex mutex_;
  std::condition_variable_any has_room_;
  std::condition_variable has_result_;
  size_t started_ = 0;
  size_t taken_ = 0;
  std::map<size_t, Batch> done_;
  std::vector<std::jthread> threads_;  // Last, so that they end first.
};

}  // namespace lockstep
