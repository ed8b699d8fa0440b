#include "infer/blender.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/error.h"
#include "core/tensor/value.h"

namespace lockstep {

std::vector<Cut> window_cuts(int64_t dim, int64_t length, int64_t size, int64_t overlap,
                             int64_t align) {
  std::vector<Cut> cuts;
  for (int64_t start = 0; start + size < length; start += size - overlap)
    cuts.push_back({dim, start, size});
  const int64_t last = (std::max<int64_t>(length - size, 0) + align - 1) / align * align;
  cuts.push_back({dim, last, length - last});
  return cuts;
}

void Blender::add(const at::Tensor& piece, int64_t start) {
  const at::Tensor before = std::exchange(pending_, piece.clone(at::MemoryFormat::Contiguous));
  const int64_t finished = start - std::exchange(start_, start);
  if (!before.defined()) return;
  if (finished > before.size(dim_)) {
    fail_input("its windows' results leave gaps of {}; raise the overlap",
               finished - before.size(dim_));
  }
  const int64_t overlap = std::min(before.size(dim_) - finished, piece.size(dim_));
  const int64_t kept = piece.is_floating_point() ? overlap / 4 : overlap / 2;
  pending_.narrow(dim_, 0, kept).copy_(before.narrow(dim_, finished, kept));
  if (const int64_t fade = overlap - (2 * kept); piece.is_floating_point() && fade > 0) {
    std::vector<int64_t> shape(piece.dim(), 1);
    shape[dim_] = fade;
    const at::Tensor falling = 1 - ((at::arange(fade, piece.options()) + 0.5) / fade);
    pending_.narrow(dim_, kept, fade)
        .lerp_(before.narrow(dim_, finished + kept, fade), falling.view(shape));
  }
  take_(before.narrow(dim_, 0, finished));
}

void Blender::finish() {
  take_(std::exchange(pending_, {}));
}

GridBlender::GridBlender(std::vector<Growth> growth, int64_t align,
                         std::function<void(const at::Tensor&)> take)
    : growth_(std::move(growth)),
      align_(align),
      outer_(growth_.front().dim, std::move(take)),
      inner_(growth_.back().dim, [this](const at::Tensor& part) { row_.push_back(part); }) {}

void GridBlender::check_shape(const at::Tensor& piece, std::span<const Cut> cuts) const {
  std::vector<int64_t> expected = first_shape_;
  const bool fits = piece.dim() == std::ssize(expected);
  for (size_t axis = 0; fits && axis < growth_.size(); ++axis) {
    const auto [dim, per_unit] = growth_[axis];
    // A last window lacks less than one unit, and the network may round that either way.
    const bool is_short = cuts[axis].length < first_cuts_[axis].length;
    if (is_short && std::abs(piece.size(dim) - expected[dim]) <= per_unit)
      expected[dim] = piece.size(dim);
  }
  if (fits && piece.sizes() == expected) return;
  fail_input("one window gives {} and another {}, so they cannot be blended",
             format_shape(first_shape_), format_shape(piece.sizes()));
}

void GridBlender::add(const at::Tensor& piece, std::span<const Cut> cuts) {
  if (first_cuts_.empty()) {
    first_cuts_.assign(cuts.begin(), cuts.end());
    first_shape_ = piece.sizes().vec();
  }
  check_shape(piece, cuts);
  const auto start_along = [&](size_t axis) {
    return cuts[axis].start / align_ * growth_[axis].per_unit;
  };
  if (growth_.size() == 1) return outer_.add(piece, start_along(0));
  if (start_along(0) != row_start_) end_row();
  row_start_ = start_along(0);
  inner_.add(piece, start_along(1));
}

void GridBlender::end_row() {
  inner_.finish();
  outer_.add(at::cat(std::exchange(row_, {}), growth_.back().dim), row_start_);
}

void GridBlender::finish() {
  if (growth_.size() > 1) end_row();
  outer_.finish();
}

}  // namespace lockstep
