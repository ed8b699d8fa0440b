#pragma once

#include <map>
#include <vector>

#include "pipeline/count.h"

namespace lockstep {

/// Where the samples of a tensor [B, ...] end, and their padding starts. Every method takes that
/// tensor, or one of its shape. Only `crop` waits for a device, if the lengths are on one.
class Padding {
 public:
  /// Maps a dimension to its true lengths, int64 [B], which are on the CPU if the host knows them.
  using Lengths = std::map<int64_t, at::Tensor>;

  Padding() = default;
  /// Makes the padding of one dimension. The arguments are those of `set`.
  Padding(int64_t dim, const at::Tensor& lengths, int64_t size) { set(dim, lengths, size); }

  /// Gives the true lengths along `dim`, which is positive and has `size` elements. A dimension
  /// that every sample is known to fill is not kept.
  void set(int64_t dim, const at::Tensor& lengths, int64_t size);
  bool empty() const { return lengths_.empty(); }
  const Lengths& lengths() const { return lengths_; }
  /// Returns the true lengths, int64 [B], along a positive `dim`, padded or not.
  at::Tensor lengths_along(const at::Tensor& x, int64_t dim) const;
  /// Says whether the host can tell, without waiting for a device, that the paddings are equal.
  bool equals(const Padding& other) const;

  /// Returns `x` with `value` in its padding, which then gets no gradient.
  at::Tensor fill(const at::Tensor& x, const at::Scalar& value = 0) const;
  /// Returns one sample without its padding, as [1, ...].
  at::Tensor crop(const at::Tensor& x, int64_t sample) const;

  /// Counts the true elements, which are those outside the padding.
  Count count(const at::Tensor& x) const;
  /// Returns the mean of the true elements, with their count.
  Term mean(const at::Tensor& x) const;
  /// Returns each sample's number of true elements, at least 1, as [B] with the options of `x`.
  at::Tensor sample_sizes(const at::Tensor& x) const;
  /// Returns the mean of each sample's true elements, as [B].
  at::Tensor sample_means(const at::Tensor& x) const;

 private:
  at::Tensor true_elements(const at::Tensor& x) const;

  Lengths lengths_;
};

/// The padding of each tensor of a value, in the order of `Value::tensors`; empty if none has any.
using Paddings = std::vector<Padding>;

/// Moves `x` to the device of `other`. The host does not wait for an accelerator.
at::Tensor to_device_of(const at::Tensor& x, const at::Tensor& other);

}  // namespace lockstep
