#include "device/streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#include "core/error.h"
#include "device/shared_library.h"

namespace lockstep {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream side_stream(c10::Device device, SideStream purpose) {
  // The table is process-wide, as are LibTorch's stream pool and its caching allocator.
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, SideStream>, c10::Stream> streams;
  const std::pair key(current_stream(device).device_index(), purpose);
  const std::scoped_lock lock(mutex);
  if (!streams.contains(key)) {
    // The other ranks wait for a collective, so it goes before the computation.
    const bool high_priority = purpose == SideStream::kCollectives;
    streams.emplace(
        key,
        c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, high_priority));
  }
  return streams.at(key);
}

c10::Event record_event(c10::Stream stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

void* native_handle(c10::Stream stream) {
  // This function of LibTorch's stable C interface needs no CUDA header, unlike c10::cuda.
  int32_t (*current_handle)(int32_t device, void** handle) = nullptr;
  SharedLibrary("libtorch_cuda.so").bind(current_handle, "aoti_torch_get_current_cuda_stream");
  const c10::StreamGuard guard(stream);
  void* handle = nullptr;
  if (current_handle(stream.device_index(), &handle) != 0) {
    fail("LibTorch has no CUDA stream on {}", stream.device().str());
  }
  return handle;
}

}  // namespace lockstep
