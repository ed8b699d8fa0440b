#include "core/tensor/gradient_buffer.h"

#include <ATen/ops/empty.h>

#include <mutex>
#include <unordered_map>

namespace lockstep {
namespace {

struct Offers {
  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl*, at::Tensor> by_leaf;
};

// The offers are process-wide, since autograd gives a backward pass nothing but its saved tensors.
Offers& offers() {
  static Offers instance;
  return instance;
}

}  // namespace

at::Tensor gradient_buffer(const at::Tensor& leaf) {
  const std::scoped_lock lock(offers().mutex);
  const auto offer = offers().by_leaf.extract(leaf.unsafeGetTensorImpl());
  // A fresh alias, since autograd copies a gradient that someone else still refers to.
  return offer ? offer.mapped().variable_data() : at::empty(leaf.sizes(), leaf.options());
}

void offer_gradient_buffer(const at::Tensor& leaf, const at::Tensor& buffer) {
  const std::scoped_lock lock(offers().mutex);
  offers().by_leaf[leaf.unsafeGetTensorImpl()] = buffer;
}

void withdraw_gradient_buffers() {
  const std::scoped_lock lock(offers().mutex);
  offers().by_leaf.clear();
}

}  // namespace lockstep
