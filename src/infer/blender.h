#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

namespace lockstep {

/// A stretch of one dimension of a tensor.
struct Cut {
  int64_t dim = 0;
  int64_t start = 0;
  int64_t length = 0;
};

/// Covers `length` positions with windows of `size` that share at least `overlap`. Both must be
/// multiples of `align`, as every start is. The last window is moved back, to be as full as that
/// allows.
std::vector<Cut> window_cuts(int64_t dim, int64_t length, int64_t size, int64_t overlap,
                             int64_t align);

/// Joins overlapping CPU tensors along one dimension, and keeps only the last of them in memory.
///
/// A window's edge has seen too little, so the outer quarters of an overlap each come from the
/// window whose middle is nearer. The half between fades linearly; integers change at its middle.
class Blender {
 public:
  /// `take` gets the result in consecutive parts.
  Blender(int64_t dim, std::function<void(const at::Tensor&)> take)
      : dim_(dim), take_(std::move(take)) {}

  /// Starts must rise. A gap after the last piece is an `InputError`.
  void add(const at::Tensor& piece, int64_t start);
  void finish();

 private:
  int64_t dim_;
  std::function<void(const at::Tensor&)> take_;
  at::Tensor pending_;
  int64_t start_ = 0;  // Where `pending_` begins.
};

/// How a result follows one axis of the input.
struct Growth {
  int64_t dim = 0;
  int64_t per_unit = 0;  ///< The result's positions for each `align` of the input's.
};

/// Blends the results of windows along one or two axes. They come row by row, and only the last
/// row stays in memory.
class GridBlender {
 public:
  /// `take` gets the result in consecutive parts along the first axis.
  GridBlender(std::vector<Growth> growth, int64_t align,
              std::function<void(const at::Tensor&)> take);
  GridBlender(const GridBlender&) = delete;
  GridBlender& operator=(const GridBlender&) = delete;

  /// `cuts` say where the window lay in the input. A shape unlike the first is an `InputError`.
  void add(const at::Tensor& piece, std::span<const Cut> cuts);
  void finish();

 private:
  void check_shape(const at::Tensor& piece, std::span<const Cut> cuts) const;
  void end_row();

  std::vector<Growth> growth_;
  int64_t align_;
  Blender outer_;
  Blender inner_;
  std::vector<at::Tensor> row_;
  int64_t row_start_ = 0;
  std::vector<Cut> first_cuts_;
  std::vector<int64_t> first_shape_;
};

}  // namespace lockstep
