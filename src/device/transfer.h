#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep {

/// Copies the tensors to `device`. Those that are there, or undefined, are returned as they are.
/// Copies run on a stream of their own, beside the current stream's work so far and before its
/// later work. The host does not wait for those from pinned memory: such a source may be dropped at
/// once, but must never be written again.
std::vector<at::Tensor> upload(const std::vector<at::Tensor>& tensors, c10::Device device);

/// Copies tensors from one accelerator into pinned host memory, while the host and the current
/// stream go on. Small tensors are joined on the device first, so that few copies are needed.
class Download {
 public:
  /// Queues the copies after the current stream's work so far. It needs at most `chunk_bytes` more
  /// on the device. Tensors on the CPU are not copied.
  explicit Download(std::vector<at::Tensor> tensors, int64_t chunk_bytes = int64_t{64} << 20);

  /// Orders the current stream after the copies, so that its later work may change the tensors.
  /// The host does not wait.
  void release_sources() const;
  /// Blocks until the copies have arrived, and returns them in order. Any thread may call it.
  const std::vector<at::Tensor>& wait() const;

 private:
  void copy_chunk(const std::vector<size_t>& members);

  std::vector<at::Tensor> tensors_;
  std::optional<c10::Event> copied_;
};

}  // namespace lockstep
