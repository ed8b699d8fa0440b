#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <vector>

namespace lockstep {

/// Adds up how long an accelerator spends on stretches of its current stream. On the CPU it does
/// nothing.
class StreamTimer {
 public:
  explicit StreamTimer(c10::Device device) : device_(device) {}

  /// Call it at the start and at the end of each stretch. It does not wait for the device.
  void mark();
  /// Waits for the device, and returns the seconds of the stretches since the last call.
  double take_seconds();

 private:
  c10::Device device_;
  std::vector<c10::Event> marks_;
};

/// Returns whether the device finishes what is queued on its current stream within `seconds`.
bool finishes_within(c10::Device device, double seconds);

}  // namespace lockstep
