#include "train/engine/buffers.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace lockstep {

PhaseBuffers::PhaseBuffers(std::vector<at::Tensor> buffers) : live_(std::move(buffers)) {
  for (const at::Tensor& buffer : live_) start_.push_back(buffer.clone());
}

void PhaseBuffers::finish_micro_batch() {
  for (size_t i = 0; i < live_.size(); ++i) {
    if (first_.size() == i) first_.push_back(live_[i].clone(at::MemoryFormat::Contiguous));
    live_[i].copy_(start_[i]);
  }
}

void PhaseBuffers::commit(Communicator& ranks, const at::Tensor& skip) {
  if (live_.empty()) return;
  if (ranks.size() > 1) {
    std::string bytes;
    for (at::Tensor& value : first_) {
      value = value.cpu();
      bytes.append(static_cast<const char*>(value.const_data_ptr()), value.nbytes());
    }
    bytes = ranks.broadcast(std::move(bytes));
    const char* next = bytes.data();
    for (const at::Tensor& value : first_) {
      std::copy_n(next, value.nbytes(), static_cast<char*>(value.data_ptr()));
      next += value.nbytes();
    }
  }
  for (size_t i = 0; i < live_.size(); ++i) {
    live_[i].copy_(at::where(skip, start_[i], first_[i].to(live_[i].device())));
  }
}

}  // namespace lockstep
