#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace lockstep {

/// A table of constants, such as a filter, that is converted once for each device and type that
/// asks for it. Copies share the conversions. Any thread may use it.
class ConstantTensor {
 public:
  ConstantTensor() = default;
  /// `values` are float64, on the CPU.
  explicit ConstantTensor(at::Tensor values);

  bool defined() const { return versions_ != nullptr; }
  const at::Tensor& values() const;
  /// Returns the values on `other`'s device and in its dtype. Never change the result in place.
  at::Tensor like(const at::Tensor& other) const;

 private:
  struct Versions;
  std::shared_ptr<Versions> versions_;
};

/// Returns float64 as it is and other floating-point types as float32, since signal processing
/// needs more bits than half precision has. Anything else throws `InputError`.
at::Tensor at_least_float32(const at::Tensor& signal);

}  // namespace lockstep
