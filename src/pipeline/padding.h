#pragma once

#include <map>
#include <vector>

#include "pipeline/count.h"

namespace lockstep {

/// Where the samples of a tensor [B, ...] end, and their padding starts. Every method takes that
/// tensor, or one of its shape. Only `crop` waits for a device, if the lengths are on one.
class Padding {
 public:
  /// int64 [B] by dimension, on the CPU wherever the host knows them.
  using Lengths = std::map<int64_t, at::Tensor>;

  Padding() = default;
  /// Along one dimension, as `set` takes it.
  Padding(int64_t dim, const at::Tensor& lengths, int64_t size) { set(dim, lengths, size); }

  /// Gives the true lengths along `dim`, which is positive and has `size` elements. A dimension
  /// that every sample is known to fill is not kept.
  void set(int64_t dim, const at::Tensor& lengths, int64_t size);
  bool empty() const { return lengths_.empty(); }
  const Lengths& lengths() const { return lengths_; }
  /// int64 [B]: the true lengths along a positive `dim`, padded or not.
  at::Tensor lengths_along(const at::Tensor& x, int64_t dim) const;
  /// Whether the host can tell that both are the same.
  bool equals(const Padding& other) const;

  /// `x` with `value` in its padding, which then gets no gradient.
  at::Tensor fill(const at::Tensor& x, const at::Scalar& value = 0) const;
  /// The true part of one sample, [1, ...].
  at::Tensor crop(const at::Tensor& x, int64_t sample) const;

  /// The number of true elements.
  Count count(const at::Tensor& x) const;
  /// The mean of the true elements.
  Term mean(const at::Tensor& x) const;
  /// [B], in the type and on the device of `x`: each sample's number of true elements, or 1.
  at::Tensor sample_sizes(const at::Tensor& x) const;
  /// [B]: the mean of each sample's true elements.
  at::Tensor sample_means(const at::Tensor& x) const;

 private:
  at::Tensor true_elements(const at::Tensor& x) const;

  Lengths lengths_;
};

/// One for each tensor of a value, in the order of `Value::tensors`; or empty if none is padded.
using Paddings = std::vector<Padding>;

/// `x` on the device of `other`. The host does not wait.
at::Tensor beside(const at::Tensor& x, const at::Tensor& other);

}  // namespace lockstep
