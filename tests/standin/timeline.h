#pragma once

// What is ordered before what. Every stream has a vector clock, so a race is found whenever the
// order is not guaranteed, however the timing falls. Every function may be called from any thread.

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace lockstep::standin {

/// Stream 0 is the default one.
constexpr int kStreams = 8;

/// A point in a stream's work, as an event records it.
struct Mark {
  std::array<int64_t, kStreams> clock{};
  bool never_reached = false;  ///< Something before it hangs.
  double recorded = 0;         ///< The host's time, in milliseconds, if an event holds the mark.

  void join(const Mark& other);
};

Mark mark_of(int stream);
/// The end of all streams' work so far.
Mark mark_of_device();
/// Orders the stream's later work after the mark.
void stream_waits(int stream, const Mark& mark);
/// Blocks until the mark is reached, which may be for ever, and completes the copies before it.
void host_waits(const Mark& mark);
/// Makes the stream hang from here on.
void hang_stream(int stream);
/// Queues a copy to the host, whose result the host must not see until it has waited for it.
void defer_until_waited_for(int stream, std::function<void()> copy);

/// The accesses to one allocation that later ones might still race with.
class AccessLog {
 public:
  /// A caching allocator hands out memory that is free only in the order of its own stream.
  AccessLog(size_t bytes, int stream);

  /// Reports a race if the bytes [begin, end) are not ordered after a conflicting access.
  void add(size_t begin, size_t end, bool writes, int stream, std::string_view what);
  /// As `Tensor::record_stream`.
  void record_stream(int stream);
  /// Reports a race if another stream might still be using the memory.
  void check_before_freeing() const;

 private:
  struct Access {
    size_t begin;
    size_t end;
    bool writes;
    int stream;
    int64_t tick;
  };

  int own_stream_;
  std::bitset<kStreams> recorded_;
  std::vector<Access> accesses_;
};

}  // namespace lockstep::standin
