#include "nn/layers.h"

#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>
#include <c10/util/accumulate.h>

#include <cmath>

#include "core/tensor/noise.h"

namespace lockstep {

WeightAndBias::WeightAndBias(const Scope& scope, at::IntArrayRef shape, const LayerStyle& style) {
  const double bound = style.gain / std::sqrt(c10::multiply_integers(shape.slice(1)));
  if (style.spectral_norm) {
    const at::Tensor noise = uniform_noise(scope.key("weight"), shape, at::kFloat);
    normalized_.emplace(scope, noise.mul(2 * bound).sub(bound));
  } else {
    plain_ = scope.uniform("weight", shape, bound);
  }
  bias_ = scope.uniform("bias", {shape[0]}, bound);
}

Conv2d::Conv2d(const Scope& scope, const Shape& shape, const LayerStyle& style)
    : shape_(shape), tensors_(scope, {shape.out, shape.in, shape.kernel, shape.kernel}, style) {}

at::Tensor Conv2d::operator()(const at::Tensor& x) const {
  return at::conv2d(x, tensors_.weight(), tensors_.bias(), shape_.stride, shape_.kernel / 2);
}

Linear::Linear(const Scope& scope, int64_t in, int64_t out, const LayerStyle& style)
    : tensors_(scope, {out, in}, style) {}

at::Tensor Linear::operator()(const at::Tensor& x) const {
  return at::linear(x, tensors_.weight(), tensors_.bias());
}

}  // namespace lockstep
