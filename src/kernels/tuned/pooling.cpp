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

bool is_whole_channels_last(const at::Tensor& maps) {
  return maps.dim() == 4 && maps.is_contiguous(at::MemoryFormat::ChannelsLast) &&
         maps.suggest_memory_format() == at::MemoryFormat::ChannelsLast &&
         maps.size(1) % kernels::kChannelUnit == 0;
}

// Describes the pooling of one map or one channels-last sample, without its addresses.
std::optional<kernels::Pooling> plan_pooling(const at::Tensor& x, at::IntArrayRef sizes,
                                             at::IntArrayRef strides, at::IntArrayRef paddings,
                                             at::IntArrayRef dilation, bool rounds_up) {
  constexpr int64_t kMostPixels = 1 << 23;  // A float32 must hold any pixel's place.
  const int64_t size = of_both_axes(sizes);
  const int64_t padding = of_both_axes(paddings);
  if (x.dim() != 4 || size < 2 || (strides.empty() ? size : of_both_axes(strides)) != 2 ||
      padding < 0 || 2 * padding > size || of_both_axes(dilation) != 1 || rounds_up ||
      std::min(x.size(2), x.size(3)) < size || x.size(2) * x.size(3) > kMostPixels ||
      !are_tunable({x}))
    return {};
  const int64_t rows = ((x.size(2) + (2 * padding) - size) / 2) + 1;
  const int64_t columns = ((x.size(3) + (2 * padding) - size) / 2) + 1;
  return {{.input = {nullptr, x.size(2), x.size(3), x.size(3)},
           .output = {nullptr, rows, columns, columns},
           .size = size,
           .padding = padding}};
}

// Runs a pass on each sample of channels-last maps, or of their gradients.
void pool_samples(void (*pass)(const kernels::Pooling&), const kernels::Pooling& plan,
                  const at::Tensor& input, const at::Tensor& output, const at::Tensor& places) {
  parallel_ranges(input.size(0), 1, [&](int64_t begin, int64_t end) {
    kernels::Pooling job = plan;
    job.channels = input.size(1);
    for (int64_t i = begin; i < end; ++i) {
      job.input.data = address_of(input, i);
      job.output.data = address_of(output, i);
      job.places = static_cast<int64_t*>(address_of(places, i));
      pass(job);
    }
  });
}

}  // namespace

Pair max_pool2d(const at::Tensor& x, at::IntArrayRef sizes, at::IntArrayRef strides,
                at::IntArrayRef paddings, at::IntArrayRef dilation, bool rounds_up) {
  const auto plan = plan_pooling(x, sizes, strides, paddings, dilation, rounds_up);
  if (!plan || !(is_channels_first(x) || is_whole_channels_last(x))) return {};
  const at::Tensor values =
      at::empty({x.size(0), x.size(1), plan->output.rows, plan->output.columns}, x.options(),
                x.suggest_memory_format());
  const at::Tensor places = at::empty_like(values, at::kLong);
  const kernels::Kernels& loops = cpu_kernels(x);
  if (!is_channels_first(x)) {
    pool_samples(loops.max_pool_last, *plan, x, values, places);
    return {{values, places}};
  }
  parallel_ranges(x.size(0) * x.size(1), 16, [&](int64_t begin, int64_t end) {
    kernels::Pooling job = *plan;
    std::vector<float> scratch(x.size(2) * kernels::pooling_row(x.size(3), job.size), -INFINITY);
    job.scratch = scratch.data();
    auto* const from = x.data_ptr<float>();
    auto* const to = values.data_ptr<float>();
    auto* const to_places = places.data_ptr<int64_t>();
    const int64_t outputs = job.output.rows * job.output.columns;
    for (int64_t i = begin; i < end; ++i) {
      job.input.data = from + (i * job.input.rows * job.input.columns);
      job.output.data = to + (i * outputs);
      job.places = to_places + (i * outputs);
      loops.max_pool(job);
    }
  });
  return {{values, places}};
}

Optional max_pool2d_backward(const at::Tensor& to_output, const at::Tensor& x,
                             at::IntArrayRef sizes, at::IntArrayRef strides,
                             at::IntArrayRef paddings, at::IntArrayRef dilation, bool rounds_up,
                             const at::Tensor& places) {
  if (places.scalar_type() != at::kLong || places.sizes() != to_output.sizes() ||
      !are_tunable({x, to_output}))
    return {};
  if (is_whole_channels_last(x) && is_whole_channels_last(places)) {
    const auto plan = plan_pooling(x, sizes, strides, paddings, dilation, rounds_up);
    if (!plan ||
        !places.sizes().equals({x.size(0), x.size(1), plan->output.rows, plan->output.columns}))
      return {};
    at::Tensor to_x = at::empty(x.sizes(), x.options(), at::MemoryFormat::ChannelsLast);
    pool_samples(cpu_kernels(x).max_pool_last_backward, *plan, to_x,
                 to_output.contiguous(at::MemoryFormat::ChannelsLast), places);
    return to_x;
  }
  if (!is_channels_first(x) || !is_channels_first(to_output) || !is_channels_first(places) ||
      x.sizes().slice(0, 2) != places.sizes().slice(0, 2))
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
