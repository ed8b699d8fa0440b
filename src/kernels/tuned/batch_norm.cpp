#include <ATen/ATen.h>

#include <algorithm>

#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"
#include "kernels/tuned/operators.h"

namespace lockstep::tuned {
namespace {

// ATen is as fast on channels-last maps, and in evaluation.
bool suits_batch_norm(const at::Tensor& x, bool training, std::initializer_list<Optional> vectors) {
  return training && x.dim() > 2 && x.is_contiguous() && are_tunable({x}) &&
         x.numel() >= kernels::kMaxLanes * x.size(0) * x.size(1) &&
         std::ranges::all_of(vectors, [&](const Optional& vector) {
           return !vector || !vector->defined() ||
                  (vector->sizes().equals({x.size(1)}) && vector->is_contiguous() &&
                   are_tunable({*vector}));
         });
}

float* elements_of(const Optional& vector) {
  return static_cast<float*>(address_of(vector.value_or(at::Tensor())));
}

kernels::Matrix channel_of(const at::Tensor& maps, int64_t channel) {
  if (!maps.defined()) return {};
  const int64_t pixels = maps.numel() / (maps.size(0) * maps.size(1));
  return {maps.data_ptr<float>() + channel * pixels, maps.size(0), pixels, pixels * maps.size(1)};
}

}  // namespace

Triple batch_norm(const at::Tensor& x, const Optional& gain, const Optional& shift,
                  const Optional& running_mean, const Optional& running_variance, bool training,
                  double momentum, double epsilon) {
  if (!suits_batch_norm(x, training, {gain, shift, running_mean, running_variance})) return {};
  const at::Tensor output = x.new_empty(x.sizes());
  const at::Tensor mean = x.new_empty({x.size(1)});
  const at::Tensor inverse_deviation = x.new_empty({x.size(1)});
  const kernels::Kernels& loops = cpu_kernels(x);
  const float* gains = elements_of(gain);
  const float* shifts = elements_of(shift);
  const auto follow = [momentum](float* running, int64_t c, double value) {
    if (running != nullptr)
      running[c] = static_cast<float>((momentum * value) + ((1 - momentum) * running[c]));
  };
  float* means = elements_of(running_mean);
  float* variances = elements_of(running_variance);
  const auto count = static_cast<double>(x.numel()) / static_cast<double>(x.size(1));
  parallel_ranges(x.size(1), 1, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      kernels::ChannelNorm job{channel_of(x, c), channel_of(output, c),
                               gains != nullptr ? gains[c] : 1, shifts != nullptr ? shifts[c] : 0,
                               epsilon};
      loops.batch_norm(job);
      mean.data_ptr<float>()[c] = static_cast<float>(job.mean);
      inverse_deviation.data_ptr<float>()[c] = static_cast<float>(job.inverse_deviation);
      follow(means, c, job.mean);
      follow(variances, c, job.variance * count / (count - 1));
    }
  });
  return {{output, mean, inverse_deviation}};
}

Triple batch_norm_backward(const at::Tensor& to_output, const at::Tensor& x, const Optional& gain,
                           const Optional& /*running_mean*/, const Optional& /*running_variance*/,
                           const Optional& mean, const Optional& inverse_deviation, bool training,
                           double /*epsilon*/, std::array<bool, 3> wanted) {
  if (!suits_batch_norm(x, training, {gain, mean, inverse_deviation}) ||
      to_output.sizes() != x.sizes() || !are_tunable({to_output}))
    return {};
  const float* gains = elements_of(gain);
  const float* means = elements_of(mean);
  const float* inverses = elements_of(inverse_deviation);
  if (means == nullptr || inverses == nullptr) return {};
  const at::Tensor given = to_output.contiguous();
  const at::Tensor to_x = wanted[0] ? x.new_empty(x.sizes()) : at::Tensor();
  const at::Tensor to_gain = x.new_empty({x.size(1)});
  const at::Tensor to_shift = x.new_empty({x.size(1)});
  const kernels::Kernels& loops = cpu_kernels(x);
  parallel_ranges(x.size(1), 1, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      kernels::ChannelNorm job{.input = channel_of(x, c),
                               .result = channel_of(to_x, c),
                               .gain = gains != nullptr ? gains[c] : 1,
                               .mean = means[c],
                               .inverse_deviation = inverses[c]};
      loops.batch_norm_backward(job, channel_of(given, c));
      to_gain.data_ptr<float>()[c] = static_cast<float>(job.gain);
      to_shift.data_ptr<float>()[c] = static_cast<float>(job.shift);
    }
  });
  return {{to_x, wanted[1] ? to_gain : at::Tensor(), wanted[2] ? to_shift : at::Tensor()}};
}

}  // namespace lockstep::tuned
