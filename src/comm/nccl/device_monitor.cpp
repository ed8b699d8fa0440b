#include "comm/nccl/device_monitor.h"

#include <chrono>
#include <condition_variable>

#include "device/gpus.h"

namespace lockstep {

DeviceMonitor::DeviceMonitor(Watchdog& watchdog, c10::Stream compute,
                             std::function<void()> check_links)
    : watchdog_(watchdog),
      compute_(compute),
      heartbeat_(compute.device_type()),
      check_links_(std::move(check_links)),
      compute_thread_(repeat([this] { poll_compute(); })),
      collectives_thread_(repeat([this] { poll_collectives(); })) {
  watchdog_.watch_device(true);
}

DeviceMonitor::~DeviceMonitor() {
  watchdog_.watch_device(false);
}

std::jthread DeviceMonitor::repeat(std::function<void()> poll) {
  return std::jthread([this, poll = std::move(poll)](const std::stop_token& stop) {
    constexpr std::chrono::milliseconds kPeriod(50);
    std::mutex mutex;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex);
    try {
      use_gpu(compute_.device_index());  // Otherwise this thread would open a context on GPU 0.
      while (!stopped.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) poll();
    } catch (const std::exception& error) {
      watchdog_.fail(error);
    }
  });
}

void DeviceMonitor::poll_compute() {
  if (!heartbeat_.query()) return;
  watchdog_.device_advanced();
  heartbeat_.record(compute_);
}

void DeviceMonitor::poll_collectives() {
  check_links_();
  const std::scoped_lock lock(mutex_);
  while (!unfinished_.empty() && unfinished_.front().query()) unfinished_.pop_front();
  watchdog_.set_in_collective(unfinished_.size() % 2 == 1);
}

void DeviceMonitor::add_collective(c10::Event started, c10::Event ended) {
  const std::scoped_lock lock(mutex_);
  unfinished_.push_back(std::move(started));
  unfinished_.push_back(std::move(ended));
}

}  // namespace lockstep
