#include "standin/timeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <mutex>
#include <thread>

#include "standin/standin.h"

namespace lockstep::standin {
namespace {

struct DeferredCopy {
  int stream;
  int64_t tick;
  std::function<void()> copy;
};

struct Timeline {
  std::mutex mutex;
  std::array<Mark, kStreams> streams;
  std::list<DeferredCopy> copies;
};

// It is never destroyed, since static tensors are freed after all else.
Timeline& timeline() {
  static auto* const only = new Timeline;
  return *only;
}

}  // namespace

void Mark::join(const Mark& other) {
  for (int i = 0; i < kStreams; ++i) clock[i] = std::max(clock[i], other.clock[i]);
  never_reached = never_reached || other.never_reached;
}

Mark mark_of(int stream) {
  const std::scoped_lock lock(timeline().mutex);
  return timeline().streams.at(stream);
}

Mark mark_of_device() {
  Mark all;
  for (int stream = 0; stream < kStreams; ++stream) all.join(mark_of(stream));
  return all;
}

void stream_waits(int stream, const Mark& mark) {
  const std::scoped_lock lock(timeline().mutex);
  timeline().streams.at(stream).join(mark);
}

void host_waits(const Mark& mark) {
  if (mark.never_reached) std::this_thread::sleep_for(std::chrono::hours(24));
  const std::scoped_lock lock(timeline().mutex);
  for (Mark& stream : timeline().streams) stream.join(mark);
  std::erase_if(timeline().copies, [&](const DeferredCopy& deferred) {
    const bool reached = deferred.tick <= mark.clock[deferred.stream];
    if (reached) deferred.copy();
    return reached;
  });
}

void hang_stream(int stream) {
  stream_waits(stream, {.never_reached = true});
}

void defer_until_waited_for(int stream, std::function<void()> copy) {
  const std::scoped_lock lock(timeline().mutex);
  timeline().copies.push_back(
      {stream, ++timeline().streams[stream].clock[stream], std::move(copy)});
}

AccessLog::AccessLog(size_t bytes, int stream)
    : own_stream_(stream), accesses_{{0, bytes, true, stream, mark_of(stream).clock[stream]}} {}

void AccessLog::add(size_t begin, size_t end, bool writes, int stream, std::string_view what) {
  const std::scoped_lock lock(timeline().mutex);
  auto& clock = timeline().streams.at(stream).clock;
  std::erase_if(accesses_, [&](const Access& old) {
    if (old.end <= begin || end <= old.begin) return false;
    if (old.tick <= clock[old.stream]) {
      return begin <= old.begin && old.end <= end && (writes || !old.writes);
    }
    if (!writes && !old.writes) return false;
    report_fault("stream race", fmt::format("{} {} on stream {} what stream {} may still be {}",
                                            what, writes ? "writes" : "reads", stream, old.stream,
                                            old.writes ? "writing" : "reading"));
  });
  accesses_.push_back({begin, end, writes, stream, ++clock[stream]});
}

void AccessLog::record_stream(int stream) {
  const std::scoped_lock lock(timeline().mutex);
  recorded_.set(stream);
}

void AccessLog::check_before_freeing() const {
  const std::scoped_lock lock(timeline().mutex);
  for (const Access& access : accesses_) {
    const bool ordered = access.tick <= timeline().streams[own_stream_].clock[access.stream];
    if (ordered || recorded_[access.stream]) continue;
    report_fault("stream race",
                 fmt::format("memory of stream {} is freed while stream {} may still use it, "
                             "with no record_stream",
                             own_stream_, access.stream));
  }
}

}  // namespace lockstep::standin
