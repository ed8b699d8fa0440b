#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace lockstep {

/// Views the elements of a contiguous CPU tensor, which must outlive the view.
template <class T = int64_t>
std::span<const T> host_values(const at::Tensor& x) {
  return {x.const_data_ptr<T>(), static_cast<size_t>(x.numel())};
}

/// How many values a mean is taken over. The host knows it wherever it follows from shapes or from
/// the loader's tensors. Otherwise it stays on the device, so that nothing waits for it.
struct Count {
  double known = 0;
  at::Tensor on_device;  ///< If defined, a float64 scalar that stands in place of `known`.

  static Count of(int64_t number) { return {static_cast<double>(number)}; }
  /// Sums a tensor of counts. The host knows the result if the tensor is on the CPU.
  static Count sum_of(const at::Tensor& counts);

  /// Divides `sum` by the count. A count of zero divides by one.
  at::Tensor divide(const at::Tensor& sum) const;
};

/// A sum and a count, held as their quotient: one micro-batch's part of a mean over the whole step.
struct Term {
  at::Tensor mean;  ///< The mean as a scalar, which is zero if the count is zero.
  Count count;
  double weight = 1;
};
using Terms = std::vector<Term>;

/// Returns the weighted sum of one or more terms' means.
at::Tensor add_terms(const Terms& terms);

}  // namespace lockstep
