#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "comm/watchdog.h"

namespace lockstep {

// Note [watching the device]. The host can block on a stuck GPU in any call: a copy, an allocation
// or a launch into a full queue. So the waits are not timed, but the device's progress is. One
// thread records event after event on the compute stream, and tells the watchdog as each completes.
// Another follows the events around each collective, which tell a GPU that hangs by itself from one
// that waits for its peers. They are two threads because recording can block, too.

/// Keeps the watchdog informed of one device, for as long as it lives.
class DeviceMonitor {
 public:
  /// `check_links` is called twenty times a second on another thread, and throws to end the job.
  DeviceMonitor(Watchdog& watchdog, c10::Stream compute, std::function<void()> check_links);
  DeviceMonitor(const DeviceMonitor&) = delete;
  DeviceMonitor& operator=(const DeviceMonitor&) = delete;
  ~DeviceMonitor();

  /// Takes the events that were recorded just before and just after a collective, on its stream.
  void add_collective(c10::Event started, c10::Event ended);

 private:
  std::jthread repeat(std::function<void()> poll);
  void poll_compute();
  void poll_collectives();

  Watchdog& watchdog_;
  c10::Stream compute_;
  c10::Event heartbeat_;
  std::function<void()> check_links_;
  std::mutex mutex_;
  std::deque<c10::Event> unfinished_;  // Starts and ends alternate, and the last is an end.
  std::jthread compute_thread_;
  std::jthread collectives_thread_;
};

}  // namespace lockstep
