#pragma once

// The matrices that Winograd's method multiplies: one for each of its 36 points.

#include <ATen/ops/empty.h>

#include "kernels/kernel_choice.h"

namespace lockstep {

/// A matrix for each point or tap. They lie a cache line more than their size apart: at a power of
/// two, one element of all of them would compete for one set of the cache.
class PlaneStack {
 public:
  PlaneStack(int64_t planes, int64_t rows, int64_t columns, const at::Tensor& like)
      : rows_(rows),
        columns_(columns),
        memory_(at::empty({planes, rows * columns + kernels::kMaxLanes}, like.options())) {}

  kernels::Planes from_column(int64_t column = 0) const {
    return {static_cast<char*>(address_of(memory_)) + column * memory_.element_size(), columns_,
            memory_.stride(0)};
  }
  kernels::Matrix matrix(int64_t plane, int64_t rows) const {
    return columns(plane, rows, 0, columns_);
  }
  int64_t plane_size() const { return rows_ * columns_; }
  /// Views `count` of a plane's columns.
  kernels::Matrix columns(int64_t plane, int64_t rows, int64_t first, int64_t count) const {
    return {static_cast<char*>(address_of(memory_, plane)) + first * memory_.element_size(), rows,
            count, columns_};
  }
  at::Tensor tensor() const {
    return memory_.narrow(1, 0, plane_size()).unflatten(1, {rows_, columns_});
  }

 private:
  int64_t rows_;
  int64_t columns_;
  at::Tensor memory_;
};

/// Some of the transformed weights, packed for products with the inputs or, `backward`, with the
/// gradient. They give the result's channels from `first` on, `count` of them.
class PointWeights {
 public:
  /// `weight` [out, in, 3, 3] must be contiguous.
  PointWeights(const at::Tensor& weight, bool backward, int64_t first, int64_t count);

  void multiply(const PlaneStack& left, const PlaneStack& result, int64_t rows) const;

 private:
  PlaneStack stack(int64_t planes, const at::Tensor& like) const;
  kernels::Packed packed(const PlaneStack& planes, int64_t plane) const;

  const kernels::Kernels& loops_;
  int64_t depth_;
  int64_t first_;
  int64_t count_;
  PlaneStack points_;
};

/// The gradient of some output channels' transformed weights, as a sum over blocks of tiles.
class PointGradients {
 public:
  PointGradients(const at::Tensor& weight, int64_t first, int64_t count);

  /// Adds the products of the transformed inputs and the transformed gradient.
  void add(const PlaneStack& inputs, const PlaneStack& gradient, int64_t rows);
  /// Transforms the sum back, into those channels of the contiguous `to_weight`.
  void write(const at::Tensor& to_weight) const;

 private:
  const kernels::Kernels& loops_;
  int64_t inputs_;
  int64_t first_;
  int64_t count_;
  PlaneStack products_;
  at::Tensor scratch_;
  bool is_empty_ = true;
};

}  // namespace lockstep
