#include "models/flowavenet/act_norm.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/error.h"
#include "core/log.h"

namespace lockstep::flowavenet {
namespace {

constexpr double kLeastDeviation = 1e-6;

/// [3, channels]: each channel's count, sum and sum of squares, in float64 on the CPU.
at::Tensor channel_moments(const at::Tensor& input) {
  const at::Tensor x = input.to(at::kCPU, at::kDouble).transpose(0, 1).flatten(1).contiguous();
  return at::stack({at::full({x.size(0)}, x.size(1), x.options()), x.sum(1), x.square().sum(1)});
}

}  // namespace

ActNorm::ActNorm(const Scope& scope, int64_t channels)
    : prefix_(scope.full_name("")),
      loc_(scope.constant("loc", {1, channels, 1}, 0)),
      scale_(scope.constant("scale", {1, channels, 1}, 1)) {}

void ActNorm::initialize(const std::vector<at::Tensor>& inputs, const SumOverMicroBatches& sum,
                         const std::vector<std::string>& loaded) const {
  const bool keep_loc = std::ranges::count(loaded, prefix_ + "loc") > 0;
  const bool keep_scale = std::ranges::count(loaded, prefix_ + "scale") > 0;
  if (keep_scale && (scale_ == 0).any().item<bool>()) {
    log::warning("{}scale was loaded with a zero, which makes the log-determinant infinite",
                 prefix_);
  }
  if (keep_loc && keep_scale) return;

  std::vector<at::Tensor> local;
  for (const at::Tensor& input : inputs) local.push_back(channel_moments(input));
  const at::Tensor moments = sum(local);
  const auto count = moments[0][0].item<double>();
  if (count < 2) {
    fail_input(
        "{}scale is set from the first batch, which must give each channel at least 2 values, but "
        "gives {}; use a longer crop or a larger batch",
        prefix_, count);
  }
  if (!moments.isfinite().all().item<bool>()) {
    fail_input(
        "{}scale is set from the first batch, which reaches it with values that are not finite; "
        "check the data and any loaded weights",
        prefix_);
  }
  const at::Tensor mean = moments[1] / count;
  const at::Tensor deviation = ((moments[2] - moments[1] * mean) / (count - 1)).clamp_min(0).sqrt();
  if (!keep_loc) loc_.copy_(-mean.view(loc_.sizes()));
  if (keep_scale) return;
  scale_.copy_((deviation + kLeastDeviation).reciprocal().view(scale_.sizes()));
  if (const auto constant = (deviation < kLeastDeviation).sum().item<int64_t>(); constant > 0) {
    log::warning(
        "{}scale starts near 1e6 in {} of {} channels, which are constant in the first batch; if "
        "the data is silent, training will not recover",
        prefix_, constant, deviation.numel());
  }
}

}  // namespace lockstep::flowavenet
