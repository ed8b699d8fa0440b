#include "optim/device_passes.h"

#include <ATen/ATen.h>

namespace lockstep {

// Gives a rule each constant as a column, with an entry for each row of a run.
struct DevicePasses::RunSettings : DeviceSettings {
  at::Tensor constant(const at::Tensor& value) const {
    return value.to(type).index_select(0, owners).unsqueeze(1);
  }
  at::Tensor constant(double value) const { return at::scalar_tensor(value, type); }

  at::Tensor owners;
  at::ScalarType type;
};

DevicePasses::DevicePasses(const FlatState& state, int64_t run_elements) : state_(state) {
  const at::Device device = state.counts().device();
  std::vector<int64_t> lengths;
  std::vector<int64_t> owners;
  for (size_t i = 0; i < state.size(); ++i) {
    lengths.push_back(state.first_row(i + 1) - state.first_row(i));
    owners.insert(owners.end(), lengths.back(), static_cast<int64_t>(i));
    if (std::ssize(owners) * FlatState::kRow < run_elements && i + 1 < state.size()) continue;
    if (owners.empty()) break;
    runs_.push_back({i + 1 - lengths.size(), i + 1, at::tensor(lengths).to(device),
                     at::tensor(owners).to(device, at::kInt)});
    lengths.clear();
    owners.clear();
  }
}

std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>> DevicePasses::match(
    const Run& run, const at::Tensor& rows, const std::vector<at::Tensor>& tensors) const {
  std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>> pairs;
  for (size_t i = run.begin; i < run.end; ++i) {
    const at::Tensor& tensor = tensors[i];
    const bool held = state_.first_row(i + 1) > state_.first_row(i);
    if (!held || !tensor.defined() || tensor.numel() == 0) continue;
    const int64_t offset = (state_.first_row(i) - state_.first_row(run.begin)) * FlatState::kRow;
    pairs.first.push_back(rows.as_strided(tensor.sizes(), tensor.strides(), offset));
    pairs.second.push_back(tensor);
  }
  return pairs;
}

at::Tensor DevicePasses::gather(const Run& run, const std::vector<at::Tensor>& tensors) const {
  at::Tensor rows = state_.arrays().weight[0].new_zeros({run.owners.numel(), FlatState::kRow});
  const auto [parts, sources] = match(run, rows, tensors);
  if (!parts.empty()) at::_foreach_copy_(parts, sources);
  return rows;
}

// An array that is not kept reads as zero.
RuleState<at::Tensor> DevicePasses::arrays_of(const Run& run) const {
  const at::Tensor weight = gather(run, state_.arrays().weight);
  const auto part = [&](const at::Tensor& buffer) {
    return buffer.defined() ? buffer.narrow(0, state_.first_row(run.begin), weight.size(0))
                            : weight.new_zeros({});
  };
  const RuleState<at::Tensor>& buffers = state_.buffers();
  return {weight, part(buffers.first), part(buffers.second), part(buffers.extra)};
}

void DevicePasses::update(const DeviceSettings& settings, const std::vector<at::Tensor>& gradients,
                          const at::Tensor& active) const {
  for (const Run& run : runs_) {
    RuleState<at::Tensor> kept = arrays_of(run);
    RuleState<at::Tensor> next = kept;
    rules::with_rule<at::Tensor>(
        RunSettings{settings, run.owners, kept.weight.scalar_type()},
        [&](const auto& rule) { rule.update(next, gather(run, gradients)); });
    const at::Tensor chosen = active.index_select(0, run.owners).unsqueeze(1);
    const auto take = [&](at::Tensor& array, const at::Tensor& value) {
      if (array.dim() > 0) at::where_out(array, chosen, value, array);
    };
    take(kept.extra, next.extra);  // This goes first: it may be the old momentum.
    take(kept.first, next.first);
    take(kept.second, next.second);
    take(kept.weight, next.weight);
    const auto [parts, weights] = match(run, kept.weight, state_.arrays().weight);
    at::_foreach_copy_(weights, parts);
  }
}

at::Tensor DevicePasses::hypergradient_terms(const DeviceSettings& settings,
                                             const std::vector<at::Tensor>& gradients) const {
  at::Tensor products = settings.count.new_zeros({settings.count.numel(), kHyperCount});
  for (const Run& run : runs_) {
    const RuleState<at::Tensor> arrays = arrays_of(run);
    const at::Tensor gradient = gather(run, gradients);
    Derivatives<at::Tensor> sums =
        rules::with_rule<at::Tensor>(RunSettings{settings, run.owners, gradient.scalar_type()},
                                     [&](const auto& rule) { return rule.derivatives(arrays); });
    for (at::Tensor& derivative : sums)
      derivative = (derivative * gradient).sum(1, false, at::kDouble);
    // `unsafe` spares it a look at the lengths, for which it would wait.
    products.narrow(0, static_cast<int64_t>(run.begin), run.lengths.numel())
        .copy_(at::segment_reduce(at::stack(sums, 1), "sum", run.lengths, {}, {}, /*axis=*/0,
                                  /*unsafe=*/true, /*initial=*/0));
  }
  return products;
}

}  // namespace lockstep
