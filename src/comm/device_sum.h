#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "comm/communicator.h"
#include "comm/packed_broadcast.h"

namespace lockstep {

/// The collectives that NCCL offers on flat tensors. The caller's later operations see the results.
class DeviceCollectives {
 public:
  virtual ~DeviceCollectives() = default;
  /// Both reductions add in place, in the tensors' own type and in the library's own order.
  virtual void all_reduce(const at::Tensor& tensor) = 0;
  virtual void reduce_to_owners(const std::vector<Owned>& tensors) = 0;
  /// Sends one tensor to each rank, and fills one from each. Any may be empty.
  virtual void all_to_all(std::vector<at::Tensor> received, std::vector<at::Tensor> sent) = 0;
  /// Fills `all` with every rank's `mine`, which have one size.
  virtual void all_gather(at::Tensor all, at::Tensor mine) = 0;
};

/// Collective. Implements `Communicator::all_reduce` for GPUs, as a sequence of operations on
/// one stream. It runs on any device, and so is tested on the CPU. An ordered sum receives at most
/// the larger of `inbox_bytes` and an even shard of all parts at once.
void sum_on_device(const std::vector<at::Tensor>& parts, const Reduction& reduction, int rank,
                   DeviceCollectives& collectives, int64_t inbox_bytes = int64_t{64} << 20);

}  // namespace lockstep
