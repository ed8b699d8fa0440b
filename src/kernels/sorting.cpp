#include "kernels/sorting.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "core/tensor/full_precision.h"
#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

using kernels::kSortChannels;

int64_t sort_jobs_a_sample(const at::Tensor& rows) {
  return (rows.size(2) + kSortChannels - 1) / kSortChannels;
}

/// Runs a sorting kernel over contiguous `rows` [B, pixels, C]. `order` has a row for each job.
at::Tensor run_channel_sort(void (*kernel)(const kernels::ChannelSort&), const at::Tensor& rows,
                            const at::Tensor& order) {
  const int64_t pixels = rows.size(1);
  const int64_t channels = rows.size(2);
  const int64_t each = sort_jobs_a_sample(rows);
  at::Tensor result = at::empty(rows.sizes(), rows.options());
  parallel_ranges(rows.size(0) * each, 1, [&](int64_t begin, int64_t end) {
    const at::Tensor scratch =
        at::empty({2 * kSortChannels * kernels::sort_length(pixels)}, rows.options());
    for (int64_t job = begin; job < end; ++job) {
      const int64_t first = job % each * kSortChannels;
      const int64_t offset = (job / each * pixels * channels + first) * rows.element_size();
      kernel({.from = static_cast<const char*>(rows.data_ptr()) + offset,
              .to = static_cast<char*>(result.data_ptr()) + offset,
              .pixels = pixels,
              .channels = std::min(kSortChannels, channels - first),
              .stride = channels,
              .order = address_of(order, job),
              .scratch = scratch.data_ptr()});
    }
  });
  return result;
}

struct SortFunction : torch::autograd::Function<SortFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows) {
    const at::Tensor order =
        at::empty({rows.size(0) * sort_jobs_a_sample(rows), rows.size(1) * kSortChannels},
                  rows.scalar_type() == at::kFloat ? at::kInt : at::kLong);
    context->save_for_backward({order});
    return run_channel_sort(cpu_kernels(rows).image.sort_channels, rows, order);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    return {run_channel_sort(cpu_kernels(gradients[0]).image.sort_channels_backward,
                             gradients[0].contiguous(), context->get_saved_variables()[0])};
  }
};

}  // namespace

at::Tensor sort_channels(const at::Tensor& given) {
  const at::Tensor maps = widened(given);
  if (backend_for(maps) != Backend::kCpu) {
    return std::get<0>(maps.flatten(2).sort(/*stable=*/true, 2, /*descending=*/false))
        .reshape(maps.sizes());
  }
  const at::Tensor last = maps.movedim(1, -1).contiguous();
  const at::Tensor rows = last.flatten(1, -2);
  const at::Tensor sorted = at::GradMode::is_enabled() && rows.requires_grad()
                                ? SortFunction::apply(rows)
                                : run_channel_sort(cpu_kernels(rows).image.sort_channels, rows, {});
  return sorted.view(last.sizes()).movedim(-1, 1);
}

}  // namespace lockstep
