#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "nn/network.h"

namespace lockstep {

/// A derived weight that is computed together with others of its class. A GPU takes longer to
/// launch one layer's operators than to run them, so a network's hundreds of layers share theirs.
/// A weight's bits must not depend on the rest of its batch, which changes with sharding.
class BatchedWeight : public DerivedWeight {
 public:
  using BatchKey = std::array<uint64_t, 2>;
  /// A batch holds weights of one class, type and key. Its first weight's methods are called.
  using Batch = std::vector<BatchedWeight*>;
  using SourceGradients = std::vector<at::Tensor>;

  /// Weights with equal keys can share a batch. With none, `refresh` and `backward` are called.
  virtual std::optional<BatchKey> batch_key() = 0;
  virtual void refresh_batch(const Batch& batch) = 0;
  /// Returns the gradients of each weight's sources, given the gradients of the weights' values.
  virtual std::vector<SourceGradients> backward_batch(const Batch& batch,
                                                      const std::vector<at::Tensor>& gradients) = 0;

  void refresh() override { refresh_batch({this}); }
  SourceGradients backward(const at::Tensor& gradient) override {
    return backward_batch({this}, {gradient})[0];
  }
};

/// A derived weight whose flat value is those of its parts, end to end.
class CompositeWeight : public DerivedWeight {
 public:
  /// A part's `value` is a flat view of `size` elements, which its `refresh` must fill in place.
  struct Part {
    std::unique_ptr<DerivedWeight> weight;
    int64_t size;
  };
  virtual const std::vector<Part>& parts() const = 0;
};

/// Calls `refresh` on each weight, but in batches where they allow it. Called without autograd.
void refresh_in_batches(const std::vector<DerivedWeight*>& weights);

/// Runs each weight's `backward`, in batches where it can, and returns its sources' gradients.
std::vector<std::vector<at::Tensor>> backward_in_batches(const std::vector<DerivedWeight*>& weights,
                                                         const std::vector<at::Tensor>& gradients);

/// Matrices of one width, stacked so that one operator serves them all.
class StackedRows {
 public:
  /// Each part is contiguous, and is viewed as a matrix of `columns`.
  StackedRows(std::vector<at::Tensor> parts, int64_t columns);

  /// Returns the matrix [all rows, columns], which may be a view of the only part.
  at::Tensor stacked() const;
  /// Cuts a tensor with a row for each stacked one into one view for each part.
  std::vector<at::Tensor> split(const at::Tensor& rows) const;
  /// Writes [all rows, columns] into the parts.
  void assign(const at::Tensor& rows) const;

 private:
  std::vector<at::Tensor> parts_;
  std::vector<int64_t> heights_;
};

/// Cuts a column with a row for each element of `like` into new tensors of those shapes. Views
/// would not do: a GPU kernel's order of additions follows a tensor's alignment, and so the batch.
std::vector<at::Tensor> unstack_like(const at::Tensor& column, std::vector<at::Tensor> like);

/// Returns source `index` of each weight in the batch.
std::vector<at::Tensor> sources_at(const BatchedWeight::Batch& batch, size_t index);
/// Stacks source `index` of each weight in the batch into one matrix of `columns`.
at::Tensor stacked_sources(const BatchedWeight::Batch& batch, size_t index, int64_t columns);

}  // namespace lockstep
