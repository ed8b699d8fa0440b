#include "engine/buffers.h"

#include <ATen/ATen.h>

namespace lockstep {

at::Tensor PhaseBuffers::Group::flatten() const {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& buffer : live) parts.push_back(buffer.reshape(-1));
  return at::cat(parts);
}

void PhaseBuffers::Group::assign(const at::Tensor& flat) const {
  at::_foreach_copy_(live, at::unflatten_dense_tensors(flat, live));
}

PhaseBuffers::PhaseBuffers(const std::vector<at::Tensor>& buffers) {
  for (const at::Tensor& buffer : buffers) {
    if (buffer.numel() > 0) groups_[buffer.scalar_type()].live.push_back(buffer);
  }
  for (auto& [type, group] : groups_) group.start = group.flatten();
}

void PhaseBuffers::restore() const {
  for (const auto& [type, group] : groups_) group.assign(group.start);
}

void PhaseBuffers::finish_micro_batch() {
  for (auto& [type, group] : groups_) {
    if (!group.first.defined()) group.first = group.flatten();
  }
  restore();
}

void PhaseBuffers::share(Communicator& comm) {
  if (groups_.empty()) return;
  std::vector<at::Tensor> firsts;
  for (const auto& [type, group] : groups_) firsts.push_back(group.first);
  comm.broadcast_from_root(firsts);
}

void PhaseBuffers::commit(const at::Tensor& skip) {
  for (const auto& [type, group] : groups_) group.assign(at::where(skip, group.start, group.first));
}

}  // namespace lockstep
