#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstddef>
#include <string_view>

namespace lockstep::standin {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

/// The calling thread's current GPU and stream.
struct ThreadState {
  c10::DeviceIndex device = 0;
  int stream = 0;
};
ThreadState& thread_state();

/// Reports a fault if the process has used another GPU before. Each rank keeps to one.
void note_use_of(c10::DeviceIndex device);

/// Its pointers are not canonical addresses, so the host faults on them. New memory holds NaNs.
c10::DeviceAllocator& device_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* pointer);

/// Where the bytes of a device pointer really are.
std::byte* host_address(const void* device_pointer);

/// Checks that these bytes lie in one allocation and that the access races with no other.
void note_access(const void* device_pointer, size_t bytes, bool writes, int stream,
                 std::string_view what);

/// Turns the crash of a host that touches a device pointer into a report.
void catch_host_access();

}  // namespace lockstep::standin
