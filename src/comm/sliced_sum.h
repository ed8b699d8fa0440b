#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "comm/communicator.h"

namespace lockstep {

/// Two collectives that only move flat tensors. Later operations of the caller see their results.
class TensorMover {
 public:
  virtual ~TensorMover() = default;
  /// Sends consecutive runs of `sent` to the ranks, and fills `received` with one from each.
  virtual void all_to_all(at::Tensor received, std::vector<int64_t> received_sizes, at::Tensor sent,
                          std::vector<int64_t> sent_sizes) = 0;
  /// Fills `all` with every rank's `mine`, which have one size.
  virtual void all_gather(at::Tensor all, at::Tensor mine) = 0;
};

/// Collective. An ordered all-reduce for GPUs, where it becomes a sequence of operations on one
/// stream: each rank adds one slice of all parts. It runs on any device, and so is tested on the
/// CPU.
void sum_in_slices(const std::vector<at::Tensor>& parts, const Reduction& reduction, int rank,
                   TensorMover& mover);

}  // namespace lockstep
