#pragma once

// The tuned forms of ATen's operators. Each takes its namesake's arguments, as plain CPU tensors,
// and gives its results in the same layout. It gives nothing where ATen is as fast, and for
// arguments that ATen would refuse. The choice follows from shapes and the processor alone.

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <optional>
#include <tuple>

namespace lockstep::tuned {

using Optional = std::optional<at::Tensor>;
using Pair = std::optional<std::tuple<at::Tensor, at::Tensor>>;
using Triple = std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>>;

/// Whether all that are defined are float32 and not empty, and the CPU kernels are on.
bool are_tunable(std::initializer_list<at::Tensor> tensors);

Optional mm(const at::Tensor& a, const at::Tensor& b);
Optional addmm(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
               const at::Scalar& beta, const at::Scalar& alpha);
Optional bmm(const at::Tensor& a, const at::Tensor& b);
/// This alone stands above autograd, so that it can write the weight's gradient into its bucket.
Optional linear(const at::Tensor& x, const at::Tensor& weight, const Optional& bias);

Optional convolution(const at::Tensor& x, const at::Tensor& weight, const Optional& bias,
                     c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                     c10::SymIntArrayRef dilation, bool transposed,
                     c10::SymIntArrayRef output_padding, const c10::SymInt& groups);
Triple convolution_backward(const at::Tensor& to_output, const at::Tensor& x,
                            const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes,
                            c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                            c10::SymIntArrayRef dilation, bool transposed,
                            c10::SymIntArrayRef output_padding, const c10::SymInt& groups,
                            std::array<bool, 3> wanted);

Pair max_pool2d(const at::Tensor& x, at::IntArrayRef sizes, at::IntArrayRef strides,
                at::IntArrayRef paddings, at::IntArrayRef dilation, bool rounds_up);
Optional max_pool2d_backward(const at::Tensor& to_output, const at::Tensor& x,
                             at::IntArrayRef sizes, at::IntArrayRef strides,
                             at::IntArrayRef paddings, at::IntArrayRef dilation, bool rounds_up,
                             const at::Tensor& places);

Triple batch_norm(const at::Tensor& x, const Optional& gain, const Optional& shift,
                  const Optional& running_mean, const Optional& running_variance, bool training,
                  double momentum, double epsilon);
Triple batch_norm_backward(const at::Tensor& to_output, const at::Tensor& x, const Optional& gain,
                           const Optional& running_mean, const Optional& running_variance,
                           const Optional& mean, const Optional& inverse_deviation, bool training,
                           double epsilon, std::array<bool, 3> wanted);

std::optional<std::reference_wrapper<at::Tensor>> bernoulli(
    at::Tensor& mask, double p, const std::optional<at::Generator>& generator);

Pair attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               double dropout, bool is_causal, const Optional& mask, std::optional<double> scale);
Triple attention_backward(const at::Tensor& to_output, const at::Tensor& query,
                          const at::Tensor& key, const at::Tensor& value, const at::Tensor& output,
                          const at::Tensor& log_totals, double dropout, bool is_causal,
                          const Optional& mask, std::optional<double> scale);

}  // namespace lockstep::tuned
