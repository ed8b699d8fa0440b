#include "optim/update_kernel.h"

#include <cmath>

#ifdef __x86_64__
#define LOCKSTEP_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define LOCKSTEP_VECTORISED
#endif

namespace lockstep::kernels {
namespace {

template <class T>
[[gnu::always_inline]] inline double squares(const T* values, int64_t count) {
  constexpr int64_t kLanes = 32;
  double lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int64_t j = 0; j < kLanes; ++j) lanes[j] += double{values[i + j]} * values[i + j];
  }
  double total = 0;
  for (; i < count; ++i) total += double{values[i]} * values[i];
  for (const double lane : lanes) total += lane;
  return total;
}

template <class T>
[[gnu::always_inline]] inline void adam(const AdamStep& step, T* __restrict weights,
                                        const T* __restrict gradient, T* __restrict mean,
                                        T* __restrict square, int64_t count) {
  const T scale = step.gradient_scale, l2 = step.l2, shrink = step.shrink, eps = step.eps;
  const T beta1 = step.beta1, rest1 = 1 - step.beta1, beta2 = step.beta2, rest2 = 1 - step.beta2;
  const T step_size = step.step_size, root_correction = step.root_correction;
  for (int64_t i = 0; i < count; ++i) {
    const T g = (gradient[i] * scale) + (l2 * weights[i]);
    mean[i] = (beta1 * mean[i]) + (rest1 * g);
    square[i] = (beta2 * square[i]) + (rest2 * g * g);
    weights[i] = (weights[i] * shrink) -
                 (step_size * mean[i] / ((std::sqrt(square[i]) * root_correction) + eps));
  }
}

LOCKSTEP_VECTORISED double squares_float(const float* values, int64_t count) {
  return squares(values, count);
}

LOCKSTEP_VECTORISED void adam_float(const AdamStep& step, float* weights, const float* gradient,
                                    float* mean, float* square, int64_t count) {
  adam(step, weights, gradient, mean, square, count);
}

}  // namespace

double sum_of_squares(const float* values, int64_t count) {
  return squares_float(values, count);
}

double sum_of_squares(const double* values, int64_t count) {
  return squares(values, count);
}

void adam_update(const AdamStep& step, float* weights, const float* gradient, float* mean,
                 float* square, int64_t count) {
  adam_float(step, weights, gradient, mean, square, count);
}

void adam_update(const AdamStep& step, double* weights, const double* gradient, double* mean,
                 double* square, int64_t count) {
  adam(step, weights, gradient, mean, square, count);
}

}  // namespace lockstep::kernels
