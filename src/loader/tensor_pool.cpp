#include "loader/tensor_pool.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <mutex>
#include <vector>

namespace lockstep {

struct TensorPool::Spares {
  static constexpr size_t kMost = 64;

  /// A spare that is too small is dropped, so there are never more blocks than were in use at once.
  at::Tensor take(int64_t bytes) {
    at::Tensor block;
    {
      const std::scoped_lock lock(mutex);
      if (!blocks.empty()) {
        block = std::move(blocks.back());
        blocks.pop_back();
      }
    }
    return block.defined() && block.numel() >= bytes ? block : at::empty({bytes}, at::kByte);
  }

  void give(at::Tensor block) {
    const std::scoped_lock lock(mutex);
    if (blocks.size() < kMost) blocks.push_back(std::move(block));
  }

  std::mutex mutex;
  std::vector<at::Tensor> blocks;
};

TensorPool::TensorPool() : spares_(std::make_shared<Spares>()) {}

at::Tensor TensorPool::empty(at::IntArrayRef shape, at::ScalarType dtype, bool pin) const {
  constexpr int64_t kLeastBytes = 128 << 10;  // The C library keeps smaller blocks itself.
  const int64_t bytes =
      c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype));
  if (pin || bytes < kLeastBytes)
    return at::empty(shape, at::TensorOptions(dtype).pinned_memory(pin));
  at::Tensor block = spares_->take(bytes);
  void* data = block.data_ptr();
  const auto give_back = [spares = spares_, block = std::move(block)](void* /*data*/) {
    spares->give(block);
  };
  return at::from_blob(data, shape, give_back, dtype);
}

}  // namespace lockstep
