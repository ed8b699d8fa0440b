#include "nn/weight_norm.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <cmath>

#include "core/checksum.h"
#include "kernels/kernel_choice.h"
#include "kernels/weight_norm.h"

namespace lockstep {

NormedParameters::NormedParameters(const Scope& scope, at::IntArrayRef shape) {
  const double bound = 1 / std::sqrt(static_cast<double>(c10::multiply_integers(shape.slice(1))));
  bias = scope.uniform("bias", {shape[0]}, bound);
  direction = scope.uniform("weight_v", shape, bound);
  gain = scope.parameter("weight_g", at::norm_except_dim(direction.detach()));
}

WeightNorm::WeightNorm(const NormedParameters& parameters, at::Tensor order)
    : order_(std::move(order)) {
  sources = {parameters.gain, parameters.direction};
  TORCH_CHECK(!order_.defined() || order_.numel() == row_length(),
              "a weight's order must name each weight of an output once");
}

std::optional<BatchedWeight::BatchKey> WeightNorm::batch_key() {
  if (backend_for(sources[1]) != Backend::kAten) return std::nullopt;
  if (order_.defined() && !order_checksum_) {
    const at::Tensor order = order_.cpu().contiguous();
    order_checksum_ = checksum(order.const_data_ptr(), order.nbytes());
  }
  return BatchKey{static_cast<uint64_t>(row_length()), order_checksum_.value_or(0)};
}

// ATen's two weight-norm operators take each row by itself, so the batch never shows in the bits.
void WeightNorm::refresh_batch(const Batch& batch) {
  std::vector<at::Tensor> values;
  for (BatchedWeight* weight : batch) {
    const at::Tensor& direction = weight->sources[1];
    if (!weight->value.defined()) weight->value = at::empty(direction.sizes(), direction.options());
    values.push_back(weight->value);
  }
  const NormedMatrix stacked{stacked_sources(batch, 0, 1), stacked_sources(batch, 1, row_length()),
                             order_};
  StackedRows(values, row_length()).assign(weight_norm(stacked, {}));
}

std::vector<BatchedWeight::SourceGradients> WeightNorm::backward_batch(
    const Batch& batch, const std::vector<at::Tensor>& gradients) {
  const StackedRows rows(gradients, row_length());
  if (order_.defined() && !inverse_order_.defined()) inverse_order_ = order_.argsort();
  const NormedMatrix stacked{stacked_sources(batch, 0, 1), stacked_sources(batch, 1, row_length()),
                             order_, inverse_order_};
  const auto [to_gains, to_directions] = weight_norm_backward(stacked, rows.stacked());
  rows.assign(to_directions);
  std::vector<SourceGradients> results;
  for (const at::Tensor& to_gain : unstack_like(to_gains, sources_at(batch, 0))) {
    const size_t i = results.size();
    results.push_back({to_gain, gradients[i].view(batch[i]->sources[1].sizes())});
  }
  return results;
}

void WeightNorm::refresh() {
  if (backend_for(sources[1]) == Backend::kAten) return BatchedWeight::refresh();
  if (!value.defined()) value = at::empty(sources[1].sizes(), sources[1].options());
  weight_norm({sources[0].view({-1, 1}), as_rows(sources[1]), order_}, as_rows(value));
}

std::vector<at::Tensor> WeightNorm::backward(const at::Tensor& gradient) {
  if (backend_for(sources[1]) == Backend::kAten) return BatchedWeight::backward(gradient);
  const auto [to_gain, to_direction] = weight_norm_backward(
      {sources[0].view({-1, 1}), as_rows(sources[1]), order_}, as_rows(gradient));
  return {to_gain.view(sources[0].sizes()), to_direction.view(sources[1].sizes())};
}

}  // namespace lockstep
