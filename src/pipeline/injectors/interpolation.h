#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace lockstep {

/// Resizes [B, C, ...] as `torch.nn.functional.interpolate` does without `align_corners`.
struct Interpolation {
  std::string mode;
  bool antialias = false;

  static std::vector<std::string> modes();
  bool can_antialias() const { return mode == "bilinear" || mode == "bicubic"; }

  /// `size` has an entry for each dimension after C. `factors`, if given, gave those sizes, and
  /// map the coordinates in place of their ratios. `key` names `x` in an `InputError`.
  at::Tensor operator()(const std::string& key, const at::Tensor& x, at::IntArrayRef size,
                        at::ArrayRef<double> factors = {}) const;
};

}  // namespace lockstep
