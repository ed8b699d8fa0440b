#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace lockstep {

/// How many values a mean is taken over. The host knows it wherever it follows from shapes or from
/// the loader's tensors. Otherwise it stays on the device, so that nothing waits for it.
struct Count {
  double known = 0;
  at::Tensor on_device;  ///< If defined, a float64 scalar that stands in place of `known`.

  static Count of(int64_t number) { return {static_cast<double>(number)}; }
  /// The sum of the elements; known if they are on the CPU.
  static Count sum_of(const at::Tensor& counts);

  /// `sum` divided by the count. A count of zero divides by one.
  at::Tensor divide(const at::Tensor& sum) const;
};

/// A sum and a count, held as their quotient: one micro-batch's part of a mean over the whole step.
struct Term {
  at::Tensor mean;  ///< A scalar; zero where the count is.
  Count count;
  double weight = 1;
};
using Terms = std::vector<Term>;

/// The weighted sum of one or more terms' means.
at::Tensor add_terms(const Terms& terms);

}  // namespace lockstep
