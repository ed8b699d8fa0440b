#include "signal/constant_tensor.h"

#include <c10/core/InferenceMode.h>

#include <mutex>
#include <vector>

#include "core/error.h"
#include "core/tensor/full_precision.h"
#include "core/tensor/value.h"

namespace lockstep {

struct ConstantTensor::Versions {
  at::Tensor original;
  std::mutex mutex;
  std::vector<at::Tensor> converted;
};

ConstantTensor::ConstantTensor(at::Tensor values) : versions_(std::make_shared<Versions>()) {
  versions_->original = std::move(values);
}

const at::Tensor& ConstantTensor::values() const {
  return versions_->original;
}

at::Tensor ConstantTensor::like(const at::Tensor& other) const {
  const std::scoped_lock lock(versions_->mutex);
  for (const at::Tensor& version : versions_->converted) {
    if (version.device() == other.device() && version.dtype() == other.dtype()) return version;
  }
  // A tensor made in inference mode could never be saved for a later backward pass.
  const c10::InferenceMode ordinary(false);
  return versions_->converted.emplace_back(
      values().to(other.device(), other.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
}

at::Tensor at_least_float32(const at::Tensor& signal) {
  if (!signal.is_floating_point()) {
    fail_input("needs floating-point values, but found {}", Value(signal).describe());
  }
  return widened(signal);
}

}  // namespace lockstep
