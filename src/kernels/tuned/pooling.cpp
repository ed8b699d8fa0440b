#include <ATen/ATen.h>

#include <algorithm>

#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"
#include "kernels/tuned/operators.h"

namespace lockstep::tuned {
namespace {

// Returns the one number that a list gives both axes, or -1.
int64_t of_both_axes(at::IntArrayRef sizes) {
  return !sizes.empty() && sizes.size() <= 2 && sizes.front() == sizes.back() ? sizes[0] : -1;
}

bool is_channels_first(const at::Tensor& maps) {
  return maps.dim() == 4 && maps.is_contiguous() &&
         maps.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

}  // namespace

Pair max_pool2d(const at::Tensor& x, at::IntArrayRef sizes, at::IntArrayRef strides,
                at::IntArrayRef paddings, at::IntArrayRef dilation, bool rounds_up) {
  constexpr int64_t kMostPixels = 1 << 23;  // A float32 must hold any pixel's place.
  const int64_t size = of_both_axes(sizes);
  const int64_t padding = of_both_axes(paddings);
  if (!is_channels_first(x) || size < 2 || (strides.empty() ? size : of_both_axes(strides)) != 2 ||
      padding < 0 || 2 * padding > size || of_both_axes(dilation) != 1 || rounds_up ||
      std::min(x.size(2), x.size(3)) < size || x.size(2) * x.size(3) > kMostPixels ||
      !are_tunable({x}))
    return {};
  const int64_t height = x.size(2);
  const int64_t width = x.size(3);
  const int64_t rows = ((height + (2 * padding) - size) / 2) + 1;
  const int64_t columns = ((width + (2 * padding) - size) / 2) + 1;
  const at::Tensor values = x.new_empty({x.size(0), x.size(1), rows, columns});
  const at::Tensor places = at::empty(values.sizes(), at::kLong);
  const kernels::Kernels& loops = cpu_kernels(x);
  parallel_ranges(x.size(0) * x.size(1), 16, [&](int64_t begin, int64_t end) {
    std::vector<float> scratch(height * kernels::pooling_row(width, size), -INFINITY);
    auto* const from = x.data_ptr<float>();
    auto* const to = values.data_ptr<float>();
    auto* const to_places = places.data_ptr<int64_t>();
    for (int64_t i = begin; i < end; ++i) {
      loops.max_pool({{from + (i * height * width), height, width, width},
                      {to + (i * rows * columns), rows, columns, columns},
                      to_places + (i * rows * columns),
                      size,
                      padding,
                      scratch.data()});
    }
  });
  return {{values, places}};
}

Optional max_pool2d_backward(const at::Tensor& to_output, const at::Tensor& x,
                             at::IntArrayRef /*sizes*/, at::IntArrayRef /*strides*/,
                             at::IntArrayRef /*paddings*/, at::IntArrayRef /*dilation*/,
                             bool /*rounds_up*/, const at::Tensor& places) {
  if (!is_channels_first(x) || !is_channels_first(to_output) || !is_channels_first(places) ||
      places.scalar_type() != at::kLong || places.sizes() != to_output.sizes() ||
      x.sizes().slice(0, 2) != places.sizes().slice(0, 2) || !are_tunable({x, to_output}))
    return {};
  at::Tensor to_x = x.new_empty(x.sizes());
  const int64_t pixels = x.size(2) * x.size(3);
  const int64_t outputs = places.size(2) * places.size(3);
  // Each map is cleared just before it is added to, so it goes to memory once.
  parallel_ranges(x.size(0) * x.size(1), 16, [&](int64_t begin, int64_t end) {
    const auto* given = to_output.const_data_ptr<float>();
    const auto* where = places.const_data_ptr<int64_t>();
    float* map = to_x.data_ptr<float>() + (begin * pixels);
    for (int64_t i = begin; i < end; ++i, map += pixels) {
      std::fill_n(map, pixels, 0.0F);
      for (int64_t j = i * outputs; j < (i + 1) * outputs; ++j) {
        if (where[j] >= 0 && where[j] < pixels) map[where[j]] += given[j];
      }
    }
  });
  return to_x;
}

}  // namespace lockstep::tuned
