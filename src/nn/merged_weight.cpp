#include "nn/merged_weight.h"

#include <ATen/ops/empty.h>

namespace lockstep {

MergedWeight::MergedWeight(std::vector<Part> parts) : parts_(std::move(parts)) {
  int64_t total = 0;
  for (const auto& [weight, size] : parts_) {
    sources.insert(sources.end(), weight->sources.begin(), weight->sources.end());
    total += size;
  }
  value = at::empty({total}, sources.at(0).options());
  int64_t offset = 0;
  for (const auto& [weight, size] : parts_) {
    weight->value = value.variable_data().narrow(0, offset, size);
    offset += size;
  }
}

void MergedWeight::refresh() {
  for (const Part& part : parts_) part.weight->refresh();
}

std::vector<at::Tensor> MergedWeight::backward(const at::Tensor& gradient) {
  std::vector<at::Tensor> gradients;
  int64_t offset = 0;
  for (const auto& [weight, size] : parts_) {
    for (at::Tensor& part : weight->backward(gradient.narrow(0, offset, size))) {
      gradients.push_back(std::move(part));
    }
    offset += size;
  }
  return gradients;
}

void SummedWeight::refresh() {
  if (!value.defined()) value = at::empty(sources[0].sizes(), sources[0].options());
  const at::Tensor sum = value.view(sources[0].sizes()).copy_(sources[0]);
  for (size_t i = 1; i < sources.size(); ++i) sum.add_(sources[i]);
}

std::vector<at::Tensor> SummedWeight::backward(const at::Tensor& gradient) {
  // Each gets memory of its own, since the caller may change a gradient in place.
  std::vector<at::Tensor> gradients{gradient.view(sources[0].sizes())};
  while (gradients.size() < sources.size()) gradients.push_back(gradients[0].clone());
  return gradients;
}

}  // namespace lockstep
