#include "kernels/tuned/unfolded.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "core/tensor/parallel.h"
#include "kernels/products.h"

namespace lockstep::tuned {

UnfoldedConvolution::UnfoldedConvolution(const at::Tensor& x, const at::Tensor& weight, Axes stride,
                                         Axes padding)
    : x_(x.contiguous()),
      weight_(weight),
      stride_(stride),
      padding_(padding),
      rows_(((x.size(2) + (2 * padding[0]) - weight.size(2)) / stride[0]) + 1),
      columns_(((x.size(3) + (2 * padding[1]) - weight.size(3)) / stride[1]) + 1),
      depth_((weight.numel() / weight.size(0)) + 1) {}

// Writes what one tap sees along a row of the output, starting from the map's pixel (y, x).
void UnfoldedConvolution::unfold_row(const float* map, int64_t y, int64_t x, float* to) const {
  const int64_t width = x_.size(3);
  const int64_t step = stride_[1];
  const auto outputs_before = [&](int64_t edge) {
    return std::clamp<int64_t>((edge - x + step - 1) / step, 0, columns_);
  };
  const int64_t first = outputs_before(0);
  const int64_t last = y < 0 || y >= x_.size(2) ? first : outputs_before(width);
  std::fill(to, to + first, 0.0F);
  if (step == 1 && first < last) {
    std::copy_n(map + ((y * width) + x + first), last - first, to + first);
  } else {
    for (int64_t i = first; i < last; ++i) to[i] = map[(y * width) + x + (i * step)];
  }
  std::fill(to + last, to + columns_, 0.0F);
}

template <class Work>
void UnfoldedConvolution::for_each_band(int64_t begin, int64_t end, const Work& work) const {
  constexpr int64_t kCachedElements = 1 << 16;
  const int64_t band = std::clamp<int64_t>(kCachedElements / (depth_ * columns_), 1, rows_);
  const at::Tensor patches = at::ones({depth_, band * columns_}, at::kFloat);
  const int64_t taps = weight_.size(2) * weight_.size(3);
  for (int64_t sample = begin; sample < end; ++sample) {
    for (int64_t top = 0; top < rows_; top += band) {
      const int64_t count = std::min(band, rows_ - top);
      for (int64_t k = 0; k < depth_ - 1; ++k) {
        const float* map = x_.const_data_ptr<float>() +
                           (((sample * x_.size(1)) + (k / taps)) * x_.size(2) * x_.size(3));
        float* to = patches.data_ptr<float>() + (k * band * columns_);
        const int64_t down = (k % taps / weight_.size(3)) - padding_[0];
        const int64_t across = (k % weight_.size(3)) - padding_[1];
        for (int64_t y = 0; y < count; ++y)
          unfold_row(map, ((top + y) * stride_[0]) + down, across, to + (y * columns_));
      }
      work(sample, top * columns_, patches.narrow(1, 0, count * columns_));
    }
  }
}

at::Tensor UnfoldedConvolution::forward(const at::Tensor& bias) const {
  const int64_t channels = weight_.size(0);
  const at::Tensor offsets = bias.defined() ? bias : weight_.new_zeros({channels});
  const at::Tensor taps = at::cat({weight_.flatten(1), offsets.unsqueeze(1)}, 1).contiguous();
  at::Tensor output = x_.new_empty(output_shape());
  parallel_ranges(x_.size(0), 1, [&](int64_t begin, int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView plain;  // Another thread does not inherit this.
    for_each_band(begin, end, [&](int64_t sample, int64_t first, const at::Tensor& patches) {
      sum_products(output[sample].flatten(1).narrow(1, first, patches.size(1)), {{{taps}, patches}},
                   channels);
    });
  });
  return output;
}

std::pair<at::Tensor, at::Tensor> UnfoldedConvolution::backward(const at::Tensor& to_output) const {
  const int64_t channels = weight_.size(0);
  const int64_t samples = x_.size(0);
  const at::Tensor given = to_output.contiguous().flatten(2);
  const int64_t parts = std::min<int64_t>(samples, at::get_num_threads());
  const at::Tensor sums = x_.new_zeros({parts, channels, depth_});
  parallel_ranges(parts, 1, [&](int64_t begin, int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView plain;
    for (int64_t part = begin; part < end; ++part) {
      const at::Tensor sum = sums[part];
      for_each_band(part * samples / parts, (part + 1) * samples / parts,
                    [&](int64_t sample, int64_t first, const at::Tensor& patches) {
                      sum_products(
                          sum, {{{given[sample].narrow(1, first, patches.size(1))}, patches.t()}},
                          channels, {.addend = sum});
                    });
    }
  });
  const at::Tensor total = sums.sum(0);
  return {total.narrow(1, 0, depth_ - 1).reshape(weight_.sizes()).contiguous(),
          total.select(1, depth_ - 1).contiguous()};
}

}  // namespace lockstep::tuned
