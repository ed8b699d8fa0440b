#pragma once

#include "core/tensor/value.h"

namespace lockstep {

/// What a loss is multiplied by so that float16 gradients do not underflow (Micikevicius et al.,
/// 2018): a power of two, which changes no other bit. It follows the reduced gradient, and so is
/// the same on every rank. Nothing here waits for the device.
class LossScale {
 public:
  static constexpr double kStart = 65536;
  static constexpr double kLeast = 1;
  static constexpr double kMost = 0x1p32;
  /// After this many updates in a row with no overflow, the scale doubles.
  static constexpr int64_t kPatience = 2000;

  explicit LossScale(at::Device device);

  /// The loss scale, a float32 scalar.
  const at::Tensor& value() const { return value_; }
  /// Halves the scale if `skip`, a boolean on its device, is set.
  void follow(const at::Tensor& skip);
  /// Lists the tensors to checkpoint; loading writes into them.
  NamedTensors state() const { return {{"loss_scale", value_}, {"loss_scale_age", age_}}; }

 private:
  at::Tensor value_;
  at::Tensor age_;
};

}  // namespace lockstep
