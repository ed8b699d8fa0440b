#pragma once

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

/// Each pass over a channel finds it in the cache, where the one before has left it.
template <class Target, class T>
class BatchNormLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes, S::load, S::min, S::row, S::store;
  using typename S::Vector;

 public:
  static void forward(ChannelNorm& job) {
    const Matrix x = job.input;
    const auto count = static_cast<double>(x.rows * x.columns);
    job.mean = total(x, [&](int64_t r, int64_t j) { return load(row(x, r) + j); }) / count;
    const T mean = job.mean;
    job.variance = total(x,
                         [&](int64_t r, int64_t j) {
                           const Vector centred = load(row(x, r) + j) - mean;
                           return centred * centred;
                         }) /
                   count;
    const double square = job.variance + job.epsilon;
    job.inverse_deviation = square == 0 ? 0 : 1 / __builtin_sqrt(square);
    const T factor = job.gain * job.inverse_deviation;
    const T shift = job.shift;
    fill(job.result,
         [&](int64_t r, int64_t j) { return (load(row(x, r) + j) - mean) * factor + shift; });
  }

  static void backward(ChannelNorm& job, const Matrix& to_output) {
    const Matrix x = job.input;
    const Matrix given = to_output;
    const auto count = static_cast<double>(x.rows * x.columns);
    const T mean = job.mean;
    const T factor = job.gain * job.inverse_deviation;
    job.shift = total(x, [&](int64_t r, int64_t j) { return load(row(given, r) + j); });
    job.gain = job.inverse_deviation * total(x, [&](int64_t r, int64_t j) {
                 return load(row(given, r) + j) * (load(row(x, r) + j) - mean);
               });
    if (job.result.data == nullptr) return;
    const T level = job.shift / count;
    const T radial = job.gain * job.inverse_deviation / count;
    fill(job.result, [&](int64_t r, int64_t j) {
      return (load(row(given, r) + j) - level - (load(row(x, r) + j) - mean) * radial) * factor;
    });
  }

 private:
  // A lane adds few terms before it is added to the total in double precision.
  static constexpr int64_t kRun = 64 * kLanes;

  /// A row's last vector overlaps the one before it, and only its new lanes count.
  template <class Term>
  [[gnu::always_inline]] static double total(const Matrix& like, const Term& term) {
    const int64_t whole = like.columns / kLanes * kLanes;
    Vector lanes;
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = T(i);
    const auto is_new = lanes >= S::all(T(kLanes - (like.columns - whole)));
    double sum = 0;
    Vector part{};
    for (int64_t r = 0, held = 0; r < like.rows; ++r) {
      if (whole < like.columns) part += is_new ? term(r, like.columns - kLanes) : Vector{};
      for (int64_t begin = 0; begin < whole; begin += kRun) {
        const int64_t end = min(begin + kRun, whole);
        for (int64_t j = begin; j < end; j += kLanes) part += term(r, j);
        held += end - begin;
        if (held < kRun) continue;
        sum += widened_sum(part);
        part = Vector{};
        held = 0;
      }
    }
    return sum + widened_sum(part);
  }

  static double widened_sum(Vector part) {
    double sums[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) sums[i] = part[i];
    for (int64_t half = kLanes / 2; half > 0; half /= 2) {
      for (int64_t i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sums[0];
  }

  template <class Value>
  [[gnu::always_inline]] static void fill(Matrix result, const Value& value) {
    const int64_t last = result.columns - kLanes;
    for (int64_t r = 0; r < result.rows; ++r) {
      for (int64_t j = 0; j < last; j += kLanes) store(row(result, r) + j, value(r, j));
      store(row(result, r) + last, value(r, last));
    }
  }
};

}  // namespace lockstep::kernels
