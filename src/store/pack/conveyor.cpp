#include "store/pack/conveyor.h"

#include <algorithm>

namespace lockstep {

Conveyor::Conveyor(const PackOptions& options, const Source& source,
                   std::vector<EntryRange> batches)
    : batches_(std::move(batches)), lead_(3 * options.threads) {
  // Rows are only copied, and every further reader of a compressed file would unpack all of it.
  const int64_t threads = options.rows ? 1 : std::min(options.threads, std::ssize(batches_));
  for (int64_t i = 0; i < threads; ++i) {
    threads_.emplace_back(
        [&, this](const std::stop_token& stop) { work(Converter(options, source), stop); });
  }
}

Conveyor::~Conveyor() {
  for (std::jthread& thread : threads_) thread.request_stop();
}

void Conveyor::work(Converter converter, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_room_.wait(lock, stop, [&] { return started_ < taken_ + lead_; }) &&
         started_ < batches_.size() && !stop.stop_requested()) {
    const size_t number = started_++;
    lock.unlock();
    Batch batch;
    try {
      batch.entries = converter.convert(batches_[number]);
    } catch (...) {
      batch.failure = std::current_exception();
    }
    lock.lock();
    done_.emplace(number, std::move(batch));
    has_result_.notify_one();
  }
}

std::vector<Converted> Conveyor::next() {
  std::unique_lock lock(mutex_);
  has_result_.wait(lock, [&] { return done_.contains(taken_); });
  Batch batch = std::move(done_.extract(taken_++).mapped());
  has_room_.notify_one();
  if (batch.failure) std::rethrow_exception(batch.failure);
  return std::move(batch.entries);
}

}  // namespace lockstep
