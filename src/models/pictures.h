#pragma once

// Networks take and give RGB pictures [B, 3, H, W] in [0, 1], and scale them as they need.

#include "core/tensor/value.h"

namespace lockstep {

/// The one argument of a call; throws `InputError` unless it is a batch of pictures.
const at::Tensor& sole_pictures(const Values& arguments);

/// ImageNet's channel means and deviations, kept on a network's device.
class ImageNetScale {
 public:
  explicit ImageNetScale(const at::TensorOptions& options);

  /// The result is channels-last.
  at::Tensor normalize(const at::Tensor& pictures) const;
  at::Tensor restore(const at::Tensor& normalized) const;

 private:
  at::Tensor mean_;
  at::Tensor deviation_;
};

}  // namespace lockstep
