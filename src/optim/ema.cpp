#include "optim/ema.h"

#include <ATen/ATen.h>

namespace lockstep {

void EmaOptions::declare(Options& options) {
  options
      .add("rate", rate,
           "The share of the average that each update keeps. It is 0.999 unless this or "
           "`half_life` is given.")
      .at_least(0)
      .below(1);
  options
      .add("half_life", half_life,
           "The number of samples after which a weight counts half, whatever the batch.")
      .above(0);
  options.add("warmup", warmup,
              "Lets the starting weights fade: after n updates `rate` is at most (1 + n) / (10 + "
              "n), and `half_life` is limited by `ramp`.");
  options
      .add("ramp", ramp, "With `warmup`, `half_life` is at most this share of the samples so far.")
      .above(0);
}

void EmaOptions::validate() const {
  if (rate && half_life) {
    fail_option("rate", "cannot stand beside 'half_life' ({}); give only one of them", *half_life);
  }
}

Ema::Ema(const EmaOptions& options, const NamedTensors& averages, const NamedTensors& parameters,
         int64_t batch)
    : options_(options), batch_(batch) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].tensor.is_floating_point()) continue;
    averages_.push_back(averages[i].tensor.detach());
    parameters_.push_back(parameters[i].tensor.detach());
  }
  const at::Device device = averages_.empty() ? at::kCPU : averages_[0].device();
  updates_ = at::zeros({}, at::device(device).dtype(at::kLong));
}

at::Tensor Ema::kept_share() const {
  const at::Tensor n = updates_.to(at::kDouble);
  if (options_.half_life) {
    const double longest = *options_.half_life / static_cast<double>(batch_);
    const at::Tensor updates_to_halve =
        options_.warmup ? (n * options_.ramp).clamp_max(longest) : at::full_like(n, longest);
    return updates_to_halve.reciprocal().neg().exp2();  // 0 at a half-life of 0
  }
  const double rate = options_.rate.value_or(0.999);
  return options_.warmup ? ((1 + n) / (10 + n)).clamp_max(rate) : at::full_like(n, rate);
}

void Ema::update(const at::Tensor& skip) {
  at::Tensor take = (1 - kept_share()).masked_fill(skip, 0);
  if (take.is_cpu()) {
    for (size_t i = 0; i < averages_.size(); ++i) {
      take = take.to(averages_[i].scalar_type());
      averages_[i].lerp_(parameters_[i], take);
    }
  } else {
    // The batched lerp takes its weight from the host, but this one stays on the device.
    const std::vector<at::Tensor> changes = at::_foreach_sub(parameters_, averages_);
    at::_foreach_mul_(changes, take.to(averages_[0].scalar_type()));
    at::_foreach_add_(averages_, changes);
  }
  updates_.add_(skip.logical_not());
}

}  // namespace lockstep
