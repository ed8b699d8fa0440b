#include "optim/ema.h"

#include <ATen/ATen.h>

namespace lockstep {

void EmaOptions::declare(Options& options) {
  options.add("rate", rate, "The share of the average that each update keeps.")
      .at_least(0)
      .below(1);
  options.add(
      "warmup", warmup,
      "After n updates keeps at most (1 + n) / (10 + n), so that the starting weights fade.");
}

Ema::Ema(const EmaOptions& options, const NamedTensors& averages, const NamedTensors& parameters)
    : options_(options) {
  for (const auto& [name, tensor] : averages) averages_.push_back(tensor.detach());
  for (const auto& [name, tensor] : parameters) parameters_.push_back(tensor.detach());
  const at::Device device = averages_.empty() ? at::kCPU : averages_[0].device();
  updates_ = at::zeros({}, at::device(device).dtype(at::kLong));
}

void Ema::update(const at::Tensor& skip) {
  const at::Tensor n = updates_.to(at::kDouble);
  const at::Tensor keep = options_.warmup ? ((1 + n) / (10 + n)).clamp_max(options_.rate)
                                          : at::full_like(n, options_.rate);
  at::Tensor take = (1 - keep).masked_fill(skip, 0);
  for (size_t i = 0; i < averages_.size(); ++i) {
    take = take.to(averages_[i].scalar_type());
    averages_[i].lerp_(parameters_[i], take);
  }
  updates_.add_(skip.logical_not());
}

}  // namespace lockstep
