#pragma once

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <limits>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <vector>

namespace lockstep {

struct PrefetchOptions {
  int64_t count = std::numeric_limits<int64_t>::max();  ///< The number of results in all.
  int64_t threads = 1;  ///< The number of workers. With none, `next` does the work itself.
  int64_t depth = 1;    ///< The most results that may be begun and not yet returned.
  const char* thread_name = "lockstep-fetch";  ///< The workers' name, of up to 15 characters.
};

/// Computes `produce(0)`, `produce(1)` and so on ahead of time on worker threads, and returns the
/// results in order. So neither they nor the first error depend on the number of threads.
///
/// Each worker calls its own copy of `produce`, which may therefore keep state. There is one
/// consumer. The destructor waits for the calls that have begun, and begins no more.
template <class Result>
class OrderedPrefetcher {
 public:
  using Produce = std::function<Result(int64_t index)>;

  OrderedPrefetcher(const PrefetchOptions& options, Produce produce)
      : options_(options), produce_(std::move(produce)) {
    try {
      for (int64_t i = 0; i < std::min(options.threads, options.count); ++i) {
        workers_.emplace_back(&OrderedPrefetcher::work, this, produce_);
      }
    } catch (...) {
      stop();
      throw;
    }
  }
  OrderedPrefetcher(const OrderedPrefetcher&) = delete;
  OrderedPrefetcher& operator=(const OrderedPrefetcher&) = delete;
  ~OrderedPrefetcher() { stop(); }

  /// Returns the next `count` results, at most `depth` of them, and is woken once for them all. If
  /// any of them failed, it rethrows the first one's error and does not advance.
  std::vector<Result> next(int64_t count) {
    if (count > std::min(options_.depth, options_.count - returned_)) {
      throw std::out_of_range("a prefetcher was asked for more results than it can hold");
    }
    std::vector<Result> results;
    if (workers_.empty()) {
      for (int64_t i = 0; i < count; ++i) results.push_back(produce_(returned_ + i));
      returned_ += count;
      return results;
    }
    std::unique_lock lock(mutex_);
    awaited_ = count;
    has_results_.wait(lock, [&] { return awaited_are_done(); });
    for (int64_t i = 0; i < count; ++i) {
      if (slots_[i].error) std::rethrow_exception(slots_[i].error);
    }
    for (int64_t i = 0; i < count; ++i) {
      results.push_back(std::move(*slots_.front().result));
      slots_.pop_front();
    }
    returned_ += count;
    lock.unlock();
    count == 1 ? has_room_.notify_one() : has_room_.notify_all();
    return results;
  }
  Result next() { return std::move(next(1).front()); }

 private:
  struct Slot {
    bool done = false;
    std::optional<Result> result;
    std::exception_ptr error;
  };

  void work(const Produce& produce) {
    ::pthread_setname_np(::pthread_self(), options_.thread_name);
    std::unique_lock lock(mutex_);
    while (true) {
      has_room_.wait(lock, [&] { return stopping_ || std::ssize(slots_) < options_.depth; });
      const int64_t index = returned_ + std::ssize(slots_);
      if (stopping_ || index == options_.count) return;
      Slot& slot = slots_.emplace_back();  // A deque never moves an element as others come and go.
      lock.unlock();
      try {
        slot.result.emplace(produce(index));
      } catch (...) {
        slot.error = std::current_exception();
      }
      lock.lock();
      slot.done = true;
      if (awaited_are_done()) has_results_.notify_one();
    }
  }

  bool awaited_are_done() const {
    return std::ssize(slots_) >= awaited_ &&
           std::ranges::all_of(slots_.begin(), slots_.begin() + awaited_, &Slot::done);
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    has_room_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  PrefetchOptions options_;
  Produce produce_;
  std::mutex mutex_;
  std::condition_variable has_room_;
  std::condition_variable has_results_;
  std::deque<Slot> slots_;  ///< The results that have been begun, from index `returned_` on.
  int64_t returned_ = 0;
  int64_t awaited_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace lockstep
