#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace lockstep {

/// A contiguous tensor, and the rank that holds its true value.
struct Owned {
  at::Tensor tensor;
  int owner = 0;
};

/// Fails unless there are `count` owners, each one of the `ranks`.
void check_owners(const std::vector<int>& owners, size_t count, int ranks);

/// The rules by which tensors are packed into messages.
struct Packing {
  at::Device device = at::kCPU;  ///< The device of the messages' buffers.
  int64_t round_bytes = 0;       ///< The most that an owner sends in a round; a multiple of 256.
  int64_t alone_bytes = 0;       ///< A piece this large is sent without a copy.
};
Packing packing_for(at::Device device, int ranks);

/// Moves tensors from their owners in rounds. In each, `exchange` must fill every message, a flat
/// tensor of bytes, from its owner. An owner's messages follow from the sizes of its own tensors
/// alone, so a rank may leave out the owners that it does not hear from.
void packed_broadcast(const std::vector<Owned>& tensors, int rank, const Packing& packing,
                      const std::function<void(const std::vector<Owned>&)>& exchange);

}  // namespace lockstep
