#include "signal/sinc_resampler.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "core/tensor/full_precision.h"
#include "core/tensor/value.h"

namespace lockstep {
namespace {

constexpr double kSincZeroCrossings = 6;
constexpr double kSincRollOff = 0.99;
// Rates with few common factors, such as 22050 and 22051, would make the dense table gigabytes.
constexpr int64_t kLargestDenseTable = 1 << 20;

}  // namespace

SincResampler::SincResampler(int64_t from_hertz, int64_t to_hertz) {
  if (std::min(from_hertz, to_hertz) < 1 || std::max(from_hertz, to_hertz) > kHighestRate) {
    fail_input("rates must be from 1 to {} Hz, but are {} and {}", kHighestRate, from_hertz,
               to_hertz);
  }
  in_ = from_hertz / std::gcd(from_hertz, to_hertz);
  out_ = to_hertz / std::gcd(from_hertz, to_hertz);
  if (in_ == out_) return;
  // The cutoff is the number of the sinc's zero crossings in each input sample.
  const double cutoff =
      kSincRollOff * static_cast<double>(std::min(in_, out_)) / static_cast<double>(in_);
  reach_ = static_cast<int64_t>(std::ceil(kSincZeroCrossings / cutoff));

  // Output p of a cycle lies p·in/out samples into it; its taps start reach - 1 before that.
  const at::Tensor position = at::arange(out_, at::kLong).unsqueeze(1) * in_;
  const at::Tensor taps = at::arange(2 * reach_, at::kLong);
  const at::Tensor fraction = position.remainder(out_).to(at::kDouble) / out_;
  const at::Tensor u = (taps - (reach_ - 1) - fraction) * cutoff;
  const at::Tensor window = (u * (std::numbers::pi / (2 * kSincZeroCrossings))).cos().square();
  at::Tensor filters = (u.sinc() * window * cutoff).masked_fill(u.abs() >= kSincZeroCrossings, 0);

  dense_ = out_ * (in_ + (2 * reach_)) <= kLargestDenseTable;
  if (dense_) {
    filters = at::zeros({out_, in_ + (2 * reach_)}, at::kDouble)
                  .scatter_(1, position.div(out_, "floor") + taps, filters);
  }
  filters_ = ConstantTensor(filters);
}

at::Tensor SincResampler::length(const at::Tensor& lengths) const {
  return (lengths * out_ + (in_ - 1)).div(in_, "floor");
}

at::Tensor SincResampler::operator()(const at::Tensor& audio) const {
  if (audio.dim() == 0 || audio.numel() == 0) {
    fail_input("audio of shape {} has no samples to resample", format_shape(audio.sizes()));
  }
  if (in_ == out_) return audio;
  const FullPrecision no_autocast;
  const int64_t count = length(audio.size(-1));
  const int64_t cycles = (count + out_ - 1) / out_;
  const int64_t right = (cycles * in_) + reach_ + 1 - audio.size(-1);
  const at::Tensor signal = at::constant_pad_nd(at_least_float32(audio), {reach_ - 1, right});
  const at::Tensor filters = filters_.like(signal);
  if (dense_) {
    const at::Tensor spans = signal.unfold(-1, filters.size(1), in_).contiguous();
    return at::linear(spans, filters).flatten(-2).narrow(-1, 0, count).contiguous();
  }
  const at::Tensor index = at::arange(count, signal.options().dtype(at::kLong));
  const at::Tensor spans =
      signal.unfold(-1, 2 * reach_, 1).index_select(-2, (index * in_).div(out_, "floor"));
  return (spans * filters.index_select(0, index.remainder(out_))).sum(-1);
}

}  // namespace lockstep
