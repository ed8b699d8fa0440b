#include "device/stream_timer.h"

#include <chrono>
#include <thread>

#include "core/tensor/torch_version.h"
#include "device/streams.h"

namespace lockstep {

void StreamTimer::mark() {
  if (device_.is_cpu()) return;
  // Only the backend's own default makes an event that can be timed.
  marks_.emplace_back(device_.type(), timed_event_flag()).record(current_stream(device_));
}

double StreamTimer::take_seconds() {
  if (!marks_.empty()) marks_.back().synchronize();
  double milliseconds = 0;
  for (size_t i = 0; i + 1 < marks_.size(); i += 2)
    milliseconds += marks_[i].elapsedTime(marks_[i + 1]);
  marks_.clear();
  return milliseconds / 1000;
}

bool finishes_within(c10::Device device, double seconds) {
  if (device.is_cpu()) return true;
  const c10::Event end = record_event(current_stream(device));
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (!end.query()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

}  // namespace lockstep
