#pragma once

#include <cstdint>

// The optimisers' inner loops, for float and double. Their bits depend on neither the alignment of
// the arrays nor the instruction set: nothing is contracted, and sums run in a fixed order.
namespace lockstep::kernels {

double sum_of_squares(const float* values, int64_t count);
double sum_of_squares(const double* values, int64_t count);

struct AdamStep {
  double gradient_scale;  ///< From clipping.
  double l2;              ///< Adds this times the weight to the gradient.
  double shrink;          ///< Multiplies the weight, for decoupled decay.
  double beta1;
  double beta2;
  double step_size;        ///< lr / (1 - beta1^t)
  double root_correction;  ///< 1 / sqrt(1 - beta2^t)
  double eps;
};

void adam_update(const AdamStep& step, float* weights, const float* gradient, float* mean,
                 float* square, int64_t count);
void adam_update(const AdamStep& step, double* weights, const double* gradient, double* mean,
                 double* square, int64_t count);

}  // namespace lockstep::kernels
