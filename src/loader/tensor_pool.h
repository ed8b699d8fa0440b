#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace lockstep {

/// Uninitialised CPU tensors whose memory is used again once they are freed. The C library gives
/// large blocks back to the kernel, which would then clear and fault in every batch afresh.
/// It is thread-safe, and a tensor may outlive its pool.
class TensorPool {
 public:
  TensorPool();

  /// Pinned tensors come from LibTorch's own cache, which knows when a copy from one is done.
  at::Tensor empty(at::IntArrayRef shape, at::ScalarType dtype, bool pin) const;

 private:
  struct Spares;
  std::shared_ptr<Spares> spares_;
};

}  // namespace lockstep
