#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

namespace lockstep {

/// What is compared of one micro-batch's losses and gradients.
struct GradientDigest {
  uint64_t bits = 0;            ///< In exact mode, a hash that any one flipped bit changes.
  std::vector<double> moments;  ///< Otherwise the norm and the sum of each tensor.
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(GradientDigest, bits, moments)
};

/// Whether two digests can be of one computation. Each moment may differ by `tolerance` times its
/// tensor's norm, or a hundredth of the norm of all, since a gradient that should be 0 is noise.
bool agree(const GradientDigest& a, const GradientDigest& b, double tolerance);

/// Gathers a digest on the tensors' device. Only `finish` waits for it.
class DigestSums {
 public:
  explicit DigestSums(bool exact) : exact_(exact) {}

  /// `part` names the tensor within its phase, in any order.
  void add(size_t phase, int part, const at::Tensor& tensor);
  GradientDigest finish() const;

 private:
  bool exact_;
  std::map<std::pair<size_t, int>, at::Tensor> sums_;
};

}  // namespace lockstep
