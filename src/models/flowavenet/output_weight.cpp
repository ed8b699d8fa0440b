#include "models/flowavenet/output_weight.h"

#include <ATen/ATen.h>

namespace lockstep::flowavenet {
namespace {

// The two halves of some flat values or gradients.
struct WeightsAndBiases {
  WeightsAndBiases(const std::vector<at::Tensor>& flats, int64_t width) {
    for (const at::Tensor& flat : flats) {
      const int64_t size = flat.numel() / (width + 1) * width;
      weights.push_back(flat.slice(0, 0, size));
      biases.push_back(flat.slice(0, size));
    }
  }

  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
};

at::Tensor output_gains(const BatchedWeight::Batch& batch) {
  return (stacked_sources(batch, 2, 1) * 3).exp_();
}

// The order in which ATen adds a row can depend on how many rows there are, and where they lie.
at::Tensor sum_each_row(const at::Tensor& rows, const StackedRows& parts) {
  if (!rows.is_cpu() && !at::globalContext().deterministicAlgorithms()) return rows.sum(1, true);
  std::vector<at::Tensor> sums = parts.split(rows);
  for (at::Tensor& sum : sums) sum = sum.clone().sum(1, true);
  return at::cat(sums);
}

}  // namespace

OutputWeight::OutputWeight(const Scope& scope, int64_t outputs, int64_t width) {
  sources = {scope.constant("conv.weight", {outputs, width, 1}, 0),
             scope.constant("conv.bias", {outputs}, 0),
             scope.constant("scale", {1, outputs, 1}, 0)};
}

std::optional<BatchedWeight::BatchKey> OutputWeight::batch_key() {
  return BatchKey{static_cast<uint64_t>(width())};
}

void OutputWeight::refresh_batch(const Batch& batch) {
  std::vector<at::Tensor> flats;
  for (const BatchedWeight* weight : batch) flats.push_back(weight->value);
  const WeightsAndBiases values(flats, width());
  const at::Tensor gains = output_gains(batch);
  StackedRows(values.weights, width()).assign(stacked_sources(batch, 0, width()) * gains);
  StackedRows(values.biases, 1).assign(stacked_sources(batch, 1, 1) * gains);
}

std::vector<BatchedWeight::SourceGradients> OutputWeight::backward_batch(
    const Batch& batch, const std::vector<at::Tensor>& gradients) {
  const WeightsAndBiases given(gradients, width());
  const StackedRows weights(given.weights, width());
  const StackedRows biases(given.biases, 1);
  const at::Tensor gains = output_gains(batch);
  const at::Tensor to_weights = weights.stacked() * gains;
  const at::Tensor to_biases = biases.stacked() * gains;
  const at::Tensor to_scales =
      sum_each_row(to_weights * stacked_sources(batch, 0, width()), weights)
          .addcmul_(to_biases, stacked_sources(batch, 1, 1))
          .mul_(3);
  weights.assign(to_weights);
  biases.assign(to_biases);
  std::vector<SourceGradients> results;
  for (const at::Tensor& to_scale : unstack_like(to_scales, sources_at(batch, 2))) {
    const size_t i = results.size();
    results.push_back(
        {given.weights[i].view(batch[i]->sources[0].sizes()), given.biases[i], to_scale});
  }
  return results;
}

}  // namespace lockstep::flowavenet
