#include "nn/module.h"

#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>

#include "core/tensor/noise.h"

namespace lockstep {

std::vector<DerivedWeight*> NativeNetwork::derived_weights() const {
  std::vector<DerivedWeight*> weights;
  weights.reserve(derived_.size());
  for (const auto& weight : derived_) weights.push_back(weight.get());
  return weights;
}

Scope Scope::operator/(const std::string& name) const {
  Scope inner = *this;
  inner.prefix_ += name + '.';
  return inner;
}

at::Tensor Scope::parameter(const std::string& name, const at::Tensor& start) const {
  at::Tensor tensor = start.detach().to(options()).contiguous().detach().requires_grad_();
  network_->parameters_.push_back({full_name(name), tensor});
  return tensor;
}

at::Tensor Scope::constant(const std::string& name, at::IntArrayRef shape, double value) const {
  return parameter(name, at::full(shape, value, options()));
}

at::Tensor Scope::uniform(const std::string& name, at::IntArrayRef shape, double bound) const {
  return parameter(name, uniform_noise(key(name), shape, at::kFloat).mul_(2 * bound).sub_(bound));
}

at::Tensor Scope::normal(const std::string& name, at::IntArrayRef shape, double deviation) const {
  return parameter(name, normal_noise(key(name), shape, at::kFloat).mul_(deviation));
}

at::Tensor Scope::buffer(const std::string& name, const at::Tensor& start) const {
  const auto type = start.is_floating_point() ? options() : options().dtype(start.dtype());
  at::Tensor tensor = start.detach().to(type).contiguous();
  network_->buffers_.push_back({full_name(name), tensor});
  return tensor;
}

void Scope::adopt(const std::string& name, std::unique_ptr<DerivedWeight> weight) const {
  const c10::NoGradGuard no_grad;
  weight->name = full_name(name);
  weight->refresh();
  weight->value.requires_grad_();
  network_->derived_.push_back(std::move(weight));
}

}  // namespace lockstep
