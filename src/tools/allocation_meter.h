#pragma once

#include <cstdint>

namespace lockstep {

/// Counts the bytes of the CPU tensors that are made while it lives. Only one may live at a time.
class AllocationMeter {
 public:
  AllocationMeter();
  AllocationMeter(const AllocationMeter&) = delete;
  AllocationMeter& operator=(const AllocationMeter&) = delete;
  ~AllocationMeter();

  /// Returns the most that they have held at once since the last call.
  int64_t take_peak() const;
};

}  // namespace lockstep
