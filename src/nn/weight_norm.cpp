#include "nn/weight_norm.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <cmath>

#include "core/checksum.h"
#include "core/tensor/parallel.h"
#include "kernels/gpu/launch.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

at::Tensor row_per_output(const at::Tensor& weight) {
  return weight.view({weight.size(0), -1});
}

void* element_address(const at::Tensor& tensor, int64_t index) {
  return static_cast<char*>(tensor.data_ptr()) + index * tensor.element_size();
}

/// Calls `work(job, begin, end)` on ranges of outputs, in parallel.
template <class Work>
void for_normed_rows(const at::Tensor& gain, const at::Tensor& direction, const at::Tensor& order,
                     const Work& work) {
  const int64_t grain = 1 + 32768 / direction.size(1);
  parallel_ranges(direction.size(0), grain, [&](int64_t begin, int64_t end) {
    work({as_matrix(direction, begin, end), element_address(gain, begin),
          order.defined() ? order.const_data_ptr<int32_t>() : nullptr},
         begin, end);
  });
}

device::NormedRows normed_rows(const at::Tensor& gain, const at::Tensor& direction,
                               const at::Tensor& order) {
  return {device::as_array(direction), device::as_array(gain.view({-1, 1})),
          order.defined() ? order.const_data_ptr<int32_t>() : nullptr};
}

}  // namespace

NormedParameters::NormedParameters(const Scope& scope, at::IntArrayRef shape) {
  const double bound = 1 / std::sqrt(static_cast<double>(c10::multiply_integers(shape.slice(1))));
  bias = scope.uniform("bias", {shape[0]}, bound);
  direction = scope.uniform("weight_v", shape, bound);
  gain = scope.parameter("weight_g", at::norm_except_dim(direction.detach()));
}

WeightNorm::WeightNorm(const NormedParameters& parameters, at::Tensor order)
    : order_(std::move(order)) {
  sources = {parameters.gain, parameters.direction};
  TORCH_CHECK(!order_.defined() || order_.numel() == row_per_output(parameters.direction).size(1),
              "a weight's order must name each weight of an output once");
}

bool WeightNorm::uses_aten() const {
  return !use_device_kernels() && !use_fused_kernels(sources[1]);
}

std::optional<BatchedWeight::BatchKey> WeightNorm::batch_key() {
  if (!uses_aten()) return std::nullopt;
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
  const at::Tensor normed = std::get<0>(
      at::_weight_norm_interface(StackedRows(sources_at(batch, 1), row_length()).stacked(),
                                 StackedRows(sources_at(batch, 0), 1).stacked()));
  StackedRows(values, row_length())
      .assign(order_.defined() ? normed.index_select(1, order_) : normed);
}

std::vector<BatchedWeight::SourceGradients> WeightNorm::backward_batch(
    const Batch& batch, const std::vector<at::Tensor>& gradients) {
  const StackedRows rows(gradients, row_length());
  at::Tensor given = rows.stacked();
  if (order_.defined()) {
    if (!inverse_order_.defined()) inverse_order_ = order_.argsort();
    given = given.index_select(1, inverse_order_);
  }
  const at::Tensor directions = StackedRows(sources_at(batch, 1), row_length()).stacked();
  const at::Tensor gains = StackedRows(sources_at(batch, 0), 1).stacked();
  const at::Tensor norms = std::get<1>(at::_weight_norm_interface(directions, gains));
  const auto [to_directions, to_gains] =
      at::_weight_norm_interface_backward(given, directions, gains, norms, 0);
  rows.assign(to_directions);
  std::vector<SourceGradients> results;
  for (const at::Tensor& to_gain : unstack_like(to_gains, sources_at(batch, 0))) {
    const size_t i = results.size();
    results.push_back({to_gain, gradients[i].view(batch[i]->sources[1].sizes())});
  }
  return results;
}

void WeightNorm::refresh() {
  if (uses_aten()) return BatchedWeight::refresh();
  const at::Tensor& gain = sources[0];
  const at::Tensor direction = row_per_output(sources[1]);
  if (!value.defined()) value = at::empty(sources[1].sizes(), direction.options());
  const at::Tensor weight = value.view(direction.sizes());
  if (use_device_kernels()) {
    device::launch(
        device::NormWeight{normed_rows(gain, direction, order_), device::as_array(weight)}, weight);
    return;
  }
  for_normed_rows(gain, direction, order_,
                  [&](const kernels::WeightNorm& job, int64_t begin, int64_t end) {
                    kernels_for(weight).weight_norm(job, as_matrix(weight, begin, end));
                  });
}

std::vector<at::Tensor> WeightNorm::backward(const at::Tensor& gradient) {
  if (uses_aten()) return BatchedWeight::backward(gradient);
  const at::Tensor& gain = sources[0];
  const at::Tensor direction = row_per_output(sources[1]);
  const at::Tensor rows = gradient.view(direction.sizes());
  if (use_device_kernels()) {
    const at::Tensor given = order_.defined() ? rows.clone() : rows;
    const at::Tensor to_gain = at::empty({rows.size(0), 1}, gain.options());
    device::launch(
        device::NormWeightBackward{normed_rows(gain, direction, order_), device::as_array(given),
                                   device::as_array(rows), device::as_array(to_gain)},
        rows);
    return {to_gain.view(gain.sizes()), rows.view(sources[1].sizes())};
  }
  const at::Tensor to_gain = at::empty(gain.sizes(), gain.options());
  for_normed_rows(
      gain, direction, order_, [&](const kernels::WeightNorm& job, int64_t begin, int64_t end) {
        const at::Tensor scratch = at::empty({rows.size(1)}, rows.options());
        kernels_for(rows).weight_norm_backward(job, as_matrix(rows, begin, end),
                                               element_address(to_gain, begin), scratch.data_ptr());
      });
  return {to_gain, rows.view(sources[1].sizes())};
}

}  // namespace lockstep
