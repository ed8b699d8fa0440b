#include "device/transfer.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <map>

#include "device/streams.h"

namespace lockstep {

std::vector<at::Tensor> upload(const std::vector<at::Tensor>& tensors, c10::Device device) {
  if (device.is_cpu()) return tensors;
  const c10::Stream consumer = current_stream(device);
  const c10::Stream copier = side_stream(device, SideStream::kUpload);
  const c10::StreamGuard guard(copier);
  std::vector<at::Tensor> copies = tensors;
  for (at::Tensor& copy : copies) {
    if (!copy.defined() || copy.device() == consumer.device()) continue;
    // The copy itself tells the pinned allocator to hold the source back until it is done.
    copy = copy.to(consumer.device(), copy.scalar_type(), /*non_blocking=*/true);
    // Once freed, this memory must not take the next upload while the consumer still reads it.
    copy.record_stream(consumer);
  }
  record_event(copier).block(consumer);
  return copies;
}

Download::Download(std::vector<at::Tensor> tensors, int64_t chunk_bytes)
    : tensors_(std::move(tensors)) {
  const auto first = std::ranges::find_if_not(tensors_, &at::Tensor::is_cpu);
  if (first == tensors_.end()) return;
  const c10::Stream copier = side_stream(first->device(), SideStream::kDownload);
  record_event(current_stream(first->device())).block(copier);
  const c10::StreamGuard guard(copier);

  struct Chunk {
    std::vector<size_t> members;
    size_t bytes = 0;
  };
  std::map<at::ScalarType, Chunk> open;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const at::Tensor& tensor = tensors_[i];
    if (tensor.is_cpu()) continue;
    tensor.record_stream(copier);
    Chunk& chunk = open[tensor.scalar_type()];
    if (!chunk.members.empty() && std::cmp_greater(chunk.bytes + tensor.nbytes(), chunk_bytes)) {
      copy_chunk(std::exchange(chunk, {}).members);
    }
    chunk.members.push_back(i);
    chunk.bytes += tensor.nbytes();
  }
  for (const auto& [type, chunk] : open) copy_chunk(chunk.members);
  copied_ = record_event(copier);
}

void Download::copy_chunk(const std::vector<size_t>& members) {
  std::vector<at::Tensor> parts;
  for (const size_t i : members) parts.push_back(tensors_[i].detach().reshape(-1));
  const at::Tensor joined = parts.size() == 1 ? parts[0] : at::cat(parts);
  const at::Tensor host =
      at::empty({joined.numel()}, at::dtype(joined.dtype()).pinned_memory(true));
  host.copy_(joined, /*non_blocking=*/true);
  int64_t offset = 0;
  for (const size_t i : members) {
    tensors_[i] = host.narrow(0, offset, tensors_[i].numel()).view(tensors_[i].sizes());
    offset += tensors_[i].numel();
  }
}

void Download::release_sources() const {
  if (copied_) copied_->block(current_stream(copied_->device()));
}

const std::vector<at::Tensor>& Download::wait() const {
  if (!copied_) return tensors_;
  const c10::DeviceGuard guard(copied_->device());  // A new thread would open a context on GPU 0.
  copied_->synchronize();
  return tensors_;
}

}  // namespace lockstep
