#include "kernels/winograd_planes.h"

#include <ATen/ceil_div.h>

namespace lockstep {
namespace {

constexpr int64_t kKernelTaps = 9;

// Views [out, in * 9] of a contiguous weight, for `outs` and `ins` channels from the given ones on.
kernels::Matrix weight_block(const at::Tensor& weight, int64_t out, int64_t outs, int64_t in,
                             int64_t ins) {
  return {static_cast<char*>(address_of(weight, out)) + in * kKernelTaps * weight.element_size(),
          outs, ins * kKernelTaps, weight.size(1) * kKernelTaps};
}

}  // namespace

PointWeights::PointWeights(const at::Tensor& weight, bool backward, int64_t first, int64_t count)
    : loops_(cpu_kernels(weight)),
      depth_(weight.size(backward ? 0 : 1)),
      first_(first),
      count_(count),
      points_(stack(kernels::kWinogradPoints, weight)) {
  // Transposed, each row is one tap of one input channel.
  const kernels::Matrix block = backward ? weight_block(weight, 0, depth_, first, count)
                                         : weight_block(weight, first, count, 0, depth_);
  const at::Tensor rows = at::empty({block.columns, block.rows}, weight.options());
  loops_.transpose(block, as_matrix(rows));
  const PlaneStack taps = stack(kKernelTaps, weight);
  if (count % kernels::kMaxLanes != 0) taps.tensor().zero_();
  for (int64_t tap = 0; tap < kKernelTaps; ++tap) {
    loops_.pack(
        {address_of(rows, tap), block.columns / kKernelTaps, block.rows, block.rows * kKernelTaps},
        backward, 0, packed(taps, tap));
  }
  // The transform treats all elements alike, so it may come after the packing.
  loops_.image.winograd_weights(taps.from_column(), points_.from_column(), points_.plane_size());
}

void PointWeights::multiply(const PlaneStack& left, const PlaneStack& result, int64_t rows) const {
  for (int64_t point = 0; point < kernels::kWinogradPoints; ++point) {
    const kernels::Segment segment{left.matrix(point, rows)};
    loops_.multiply({&segment, 1, rows}, packed(points_, point), {},
                    result.columns(point, rows, first_, count_), 0, rows);
  }
}

PlaneStack PointWeights::stack(int64_t planes, const at::Tensor& like) const {
  return {planes, depth_, at::round_up(count_, kernels::kMaxLanes), like};
}

kernels::Packed PointWeights::packed(const PlaneStack& planes, int64_t plane) const {
  return {planes.matrix(plane, depth_).data, depth_, count_};
}

PointGradients::PointGradients(const at::Tensor& weight, int64_t first, int64_t count)
    : loops_(cpu_kernels(weight)),
      inputs_(weight.size(1)),
      first_(first),
      count_(count),
      products_(kernels::kWinogradPoints, inputs_, count, weight),
      scratch_(at::empty({kernels::kCorrelationScratch}, weight.options())) {}

void PointGradients::add(const PlaneStack& inputs, const PlaneStack& gradient, int64_t rows) {
  for (int64_t point = 0; point < kernels::kWinogradPoints; ++point) {
    const kernels::Segment segment{gradient.columns(point, rows, first_, count_)};
    loops_.correlate(inputs.matrix(point, rows), {&segment, 1, rows},
                     products_.matrix(point, inputs_), nullptr, !is_empty_, scratch_.data_ptr());
  }
  is_empty_ = false;
}

void PointGradients::write(const at::Tensor& to_weight) const {
  const at::Tensor rows = at::empty({inputs_ * kKernelTaps, count_}, to_weight.options());
  for (int64_t in = 0; in < inputs_; ++in) {
    loops_.image.winograd_weights_backward({address_of(rows, in * kKernelTaps), count_, count_},
                                           products_.from_column(in * count_), count_);
  }
  loops_.transpose(as_matrix(rows), weight_block(to_weight, first_, count_, 0, inputs_));
}

}  // namespace lockstep
