#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <cstdint>

namespace lockstep {

/// Returns the stream on which the calling thread queues its operators for this accelerator.
c10::Stream current_stream(c10::Device device);

enum class SideStream : uint8_t { kUpload, kDownload, kCollectives };

/// Returns a stream that runs beside the current one. Each purpose always gets the same one, since
/// the allocator reuses a block only on the stream that it was made for.
c10::Stream side_stream(c10::Device device, SideStream purpose);

/// Records an event that completes once all that is now queued on `stream` has.
c10::Event record_event(c10::Stream stream);

/// Returns the stream as NVIDIA's libraries take it: a cudaStream_t.
void* native_handle(c10::Stream stream);

}  // namespace lockstep
