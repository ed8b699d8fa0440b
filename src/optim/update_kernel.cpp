#include "optim/update_kernel.h"

#include <algorithm>

// `flatten` inlines the loops into each clone, so that they are compiled for its instructions.
#if defined(__x86_64__) && !defined(__clang__)
#define LOCKSTEP_VECTORISED __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define LOCKSTEP_VECTORISED
#endif

namespace lockstep::kernels {
namespace {

// Zeros replace absent arrays a chunk at a time, which keeps the loops free of branches.
constexpr int64_t kChunk = 512;

template <class T>
double inner_product(const T* a, const T* b, int64_t count) {
  constexpr int64_t kLanes = 32;
  double lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int64_t j = 0; j < kLanes; ++j) lanes[j] += double{a[i + j]} * b[i + j];
  }
  double total = 0;
  for (; i < count; ++i) total += double{a[i]} * b[i];
  for (const double lane : lanes) total += lane;
  return total;
}

template <class T, class Work>
void for_each_chunk(const RuleState<T*>& state, int64_t count, const Work& work) {
  T zeros[3][kChunk];
  for (int64_t begin = 0; begin < count; begin += kChunk) {
    const int64_t size = std::min(kChunk, count - begin);
    const auto part = [&](T* array, T* substitute) {
      if (array != nullptr) return array + begin;
      std::fill_n(substitute, size, T{0});
      return substitute;
    };
    work(RuleState<T*>{state.weight + begin, part(state.first, zeros[0]),
                       part(state.second, zeros[1]), part(state.extra, zeros[2])},
         begin, size);
  }
}

template <class T>
void update_elements(const RuleSettings& settings, const RuleState<T*>& state, const T* gradient,
                     int64_t count) {
  rules::with_rule<T>(settings, [&](const auto rule) {
    for_each_chunk(state, count, [&](const RuleState<T*> at, int64_t begin, int64_t size) {
#pragma GCC ivdep
      for (int64_t i = 0; i < size; ++i) {
        RuleState<T> x{at.weight[i], at.first[i], at.second[i], 0};
        rule.update(x, gradient[begin + i]);
        at.weight[i] = x.weight;
        at.first[i] = x.first;
        at.second[i] = x.second;
        at.extra[i] = x.extra;
      }
    });
  });
}

template <class T>
Derivatives<double> sum_hypergradient_terms(const RuleSettings& settings,
                                            const RuleState<T*>& state, const T* gradient,
                                            int64_t count) {
  Derivatives<double> totals = {};
  rules::with_rule<T>(settings, [&](const auto rule) {
    for_each_chunk(state, count, [&](const RuleState<T*> at, int64_t begin, int64_t size) {
      T derivatives[kHyperCount][kChunk];
#pragma GCC ivdep
      for (int64_t i = 0; i < size; ++i) {
        const Derivatives<T> found =
            rule.derivatives(RuleState<T>{at.weight[i], at.first[i], at.second[i], at.extra[i]});
        for (size_t h = 0; h < kHyperCount; ++h) derivatives[h][i] = found[h];
      }
      for (size_t h = 0; h < kHyperCount; ++h)
        totals[h] += inner_product(derivatives[h], gradient + begin, size);
    });
  });
  return totals;
}

}  // namespace

LOCKSTEP_VECTORISED double sum_of_squares(const float* values, int64_t count) {
  return inner_product(values, values, count);
}
double sum_of_squares(const double* values, int64_t count) {
  return inner_product(values, values, count);
}

LOCKSTEP_VECTORISED void update(const RuleSettings& settings, RuleState<float*> state,
                                const float* gradient, int64_t count) {
  update_elements(settings, state, gradient, count);
}

void update(const RuleSettings& settings, RuleState<double*> state, const double* gradient,
            int64_t count) {
  update_elements(settings, state, gradient, count);
}

LOCKSTEP_VECTORISED Derivatives<double> hypergradient_terms(const RuleSettings& settings,
                                                            RuleState<float*> state,
                                                            const float* gradient, int64_t count) {
  return sum_hypergradient_terms(settings, state, gradient, count);
}

Derivatives<double> hypergradient_terms(const RuleSettings& settings, RuleState<double*> state,
                                        const double* gradient, int64_t count) {
  return sum_hypergradient_terms(settings, state, gradient, count);
}

}  // namespace lockstep::kernels
