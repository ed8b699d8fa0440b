#include "nn/spectral_norm.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "core/tensor/full_precision.h"
#include "core/tensor/noise.h"

namespace lockstep {
namespace {

void power_iteration(const at::Tensor& matrix, const at::Tensor& u, const at::Tensor& v) {
  const c10::NoGradGuard no_grad;
  const auto normalize_into = [](at::Tensor unit, const at::Tensor& x) {
    at::div_out(unit, x, x.norm().clamp_min_(1e-12));
  };
  normalize_into(v, matrix.t().mv(u));
  normalize_into(u, matrix.mv(v));
}

}  // namespace

SpectralNorm::SpectralNorm(const Scope& scope, const at::Tensor& start)
    : network_(&scope.network()), weight_(scope.parameter("weight_orig", start)) {
  constexpr int kFirstIterations = 15;
  const at::Tensor matrix = start.flatten(1).to(at::kCPU, at::kDouble);
  const at::Tensor u = normal_noise(scope.key("weight_u"), {matrix.size(0)}, at::kDouble);
  const at::Tensor v = at::empty({matrix.size(1)}, at::kDouble);
  for (int i = 0; i < kFirstIterations; ++i) power_iteration(matrix, u, v);
  u_ = scope.buffer("weight_u", u);
  v_ = scope.buffer("weight_v", v);
}

at::Tensor SpectralNorm::operator()() const {
  const FullPrecision full_precision;
  const at::Tensor matrix = weight_.flatten(1);
  if (network_->training()) power_iteration(matrix, u_, v_);
  // The graph keeps copies, because the next call, or the engine, overwrites the buffers.
  return weight_ / u_.clone().dot(matrix.mv(v_.clone()));
}

}  // namespace lockstep
