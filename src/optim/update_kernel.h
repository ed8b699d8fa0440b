#pragma once

#include <cstdint>

#include "optim/rules.h"

// The optimisers' inner loops, for float and double. Their bits depend on neither the alignment of
// the arrays nor the instruction set: nothing is contracted, and sums run in a fixed order.
namespace lockstep::kernels {

double sum_of_squares(const float* values, int64_t count);
double sum_of_squares(const double* values, int64_t count);

/// Applies one update. An array of the state that is null reads as zeros, and is not kept.
void update(const RuleSettings& settings, RuleState<float*> state, const float* gradient,
            int64_t count);
void update(const RuleSettings& settings, RuleState<double*> state, const double* gradient,
            int64_t count);

/// The inner products of `gradient` with the derivatives of the update that left `state`.
Derivatives<double> hypergradient_terms(const RuleSettings& settings, RuleState<float*> state,
                                        const float* gradient, int64_t count);
Derivatives<double> hypergradient_terms(const RuleSettings& settings, RuleState<double*> state,
                                        const double* gradient, int64_t count);

}  // namespace lockstep::kernels
