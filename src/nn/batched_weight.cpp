#include "nn/batched_weight.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <map>
#include <tuple>
#include <typeindex>

namespace lockstep {
namespace {

// A batch needs a few times its size in temporary memory.
constexpr int64_t kMostBatchElements = int64_t{1} << 25;

// A weight that has no parts of its own.
struct SimpleWeight {
  DerivedWeight* weight;
  size_t whole;         // Which of the caller's weights it belongs to.
  at::Tensor gradient;  // Undefined for a refresh.
};

std::vector<SimpleWeight> split_into_parts(const std::vector<DerivedWeight*>& weights,
                                           const std::vector<at::Tensor>& gradients) {
  std::vector<SimpleWeight> simple;
  for (size_t i = 0; i < weights.size(); ++i) {
    const at::Tensor gradient = gradients.empty() ? at::Tensor() : gradients[i];
    const auto* merged = dynamic_cast<const CompositeWeight*>(weights[i]);
    if (merged == nullptr) {
      simple.push_back({weights[i], i, gradient});
      continue;
    }
    int64_t offset = 0;
    for (const auto& [part, size] : merged->parts()) {
      simple.push_back(
          {part.get(), i, gradient.defined() ? gradient.narrow(0, offset, size) : gradient});
      offset += size;
    }
  }
  return simple;
}

struct BatchPlan {
  struct Planned {
    BatchedWeight::Batch weights;
    std::vector<size_t> positions;
    int64_t elements = 0;
  };
  std::vector<Planned> batches;
  std::vector<size_t> alone;
};

BatchPlan plan_batches(const std::vector<SimpleWeight>& weights) {
  BatchPlan plan;
  std::map<std::tuple<std::type_index, at::ScalarType, BatchedWeight::BatchKey>, size_t> open;
  for (size_t i = 0; i < weights.size(); ++i) {
    auto* weight = dynamic_cast<BatchedWeight*>(weights[i].weight);
    const auto key = weight != nullptr ? weight->batch_key() : std::nullopt;
    if (!key) {
      plan.alone.push_back(i);
      continue;
    }
    const auto [entry, is_new] =
        open.try_emplace({typeid(*weight), weight->sources[0].scalar_type(), *key});
    if (is_new || plan.batches[entry->second].elements >= kMostBatchElements) {
      entry->second = plan.batches.size();
      plan.batches.emplace_back();
    }
    BatchPlan::Planned& batch = plan.batches[entry->second];
    batch.weights.push_back(weight);
    batch.positions.push_back(i);
    for (const at::Tensor& source : weight->sources) batch.elements += source.numel();
  }
  return plan;
}

}  // namespace

void refresh_in_batches(const std::vector<DerivedWeight*>& weights) {
  const std::vector<SimpleWeight> simple = split_into_parts(weights, {});
  const BatchPlan plan = plan_batches(simple);
  for (const size_t i : plan.alone) simple[i].weight->refresh();
  for (const auto& batch : plan.batches) batch.weights[0]->refresh_batch(batch.weights);
}

std::vector<std::vector<at::Tensor>> backward_in_batches(const std::vector<DerivedWeight*>& weights,
                                                         const std::vector<at::Tensor>& gradients) {
  const std::vector<SimpleWeight> simple = split_into_parts(weights, gradients);
  const BatchPlan plan = plan_batches(simple);
  std::vector<std::vector<at::Tensor>> of_simple(simple.size());
  for (const size_t i : plan.alone) of_simple[i] = simple[i].weight->backward(simple[i].gradient);
  for (const auto& batch : plan.batches) {
    std::vector<at::Tensor> given;
    for (const size_t i : batch.positions) given.push_back(simple[i].gradient);
    auto results = batch.weights[0]->backward_batch(batch.weights, given);
    for (size_t j = 0; j < results.size(); ++j)
      of_simple[batch.positions[j]] = std::move(results[j]);
  }
  std::vector<std::vector<at::Tensor>> of_wholes(weights.size());
  for (size_t i = 0; i < simple.size(); ++i) {
    for (at::Tensor& gradient : of_simple[i])
      of_wholes[simple[i].whole].push_back(std::move(gradient));
  }
  return of_wholes;
}

StackedRows::StackedRows(std::vector<at::Tensor> parts, int64_t columns)
    : parts_(std::move(parts)) {
  for (at::Tensor& part : parts_) {
    part = part.view({-1, columns});
    heights_.push_back(part.size(0));
  }
}

at::Tensor StackedRows::stacked() const {
  return parts_.size() == 1 ? parts_[0] : at::cat(parts_);
}

std::vector<at::Tensor> StackedRows::split(const at::Tensor& rows) const {
  return rows.split_with_sizes(heights_);
}

void StackedRows::assign(const at::Tensor& rows) const {
  at::_foreach_copy_(parts_, split(rows));
}

std::vector<at::Tensor> unstack_like(const at::Tensor& column, std::vector<at::Tensor> like) {
  for (at::Tensor& tensor : like) tensor = at::empty(tensor.sizes(), column.options());
  StackedRows(like, 1).assign(column);
  return like;
}

std::vector<at::Tensor> sources_at(const BatchedWeight::Batch& batch, size_t index) {
  std::vector<at::Tensor> sources;
  for (const BatchedWeight* weight : batch) sources.push_back(weight->sources[index]);
  return sources;
}

at::Tensor stacked_sources(const BatchedWeight::Batch& batch, size_t index, int64_t columns) {
  return StackedRows(sources_at(batch, index), columns).stacked();
}

}  // namespace lockstep
