#include "models/flowavenet/merged_weight.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

namespace lockstep::flowavenet {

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
  refresh_in_batches({this});
}

std::vector<at::Tensor> MergedWeight::backward(const at::Tensor& gradient) {
  return backward_in_batches({this}, {gradient})[0];
}

void SummedWeight::refresh_batch(const Batch& batch) {
  std::vector<at::Tensor> sums;
  for (BatchedWeight* weight : batch) {
    const at::Tensor& term = weight->sources[0];
    if (!weight->value.defined()) weight->value = at::empty(term.sizes(), term.options());
    sums.push_back(weight->value.view(term.sizes()));
  }
  at::_foreach_copy_(sums, sources_at(batch, 0));
  for (size_t i = 1; i < sources.size(); ++i) at::_foreach_add_(sums, sources_at(batch, i));
}

std::vector<BatchedWeight::SourceGradients> SummedWeight::backward_batch(
    const Batch& batch, const std::vector<at::Tensor>& gradients) {
  // Each source gets memory of its own, since the caller may change a gradient in place.
  std::vector<SourceGradients> results;
  std::vector<at::Tensor> originals;
  std::vector<at::Tensor> copies;
  for (size_t i = 0; i < batch.size(); ++i) {
    const at::Tensor gradient = gradients[i].view(batch[i]->sources[0].sizes());
    SourceGradients& result = results.emplace_back(1, gradient);
    while (result.size() < sources.size()) {
      originals.push_back(gradient);
      copies.push_back(result.emplace_back(at::empty(gradient.sizes(), gradient.options())));
    }
  }
  if (!copies.empty()) at::_foreach_copy_(copies, originals);
  return results;
}

}  // namespace lockstep::flowavenet
