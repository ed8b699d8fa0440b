#pragma once

// Note [CUDA kernels]. A kernel is a struct of `Array`s with a number of independent `jobs()`,
// each done by one warp in `run<T>(job, warp)`, which computes in T. It tells lanes apart only
// through the warp:
//
//   warp.each(count, f)           calls f(i) for each i below `count`
//   warp.reduce(count, f, how)    gives every lane the `Sum` of those f(i)
//
// No lane reads what another has written, and nothing is added atomically. So the results are
// reproducible, and the same source runs on the host, where tests check it.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstdint>

#include "kernels/cpu/maths.h"

namespace lockstep::gpu {

inline constexpr int kWarpLanes = 32;
inline constexpr int kBlockThreads = 128;

LOCKSTEP_ANYWHERE int64_t parts_of(int64_t total, int64_t part) {
  return (total + part - 1) / part;
}
LOCKSTEP_ANYWHERE int64_t at_most(int64_t value, int64_t limit) {
  return value < limit ? value : limit;
}
LOCKSTEP_ANYWHERE int64_t blocks_for(int64_t jobs) {
  return parts_of(jobs, kBlockThreads / kWarpLanes);
}
/// Returns a thread's job, which in the last block may be past the last job.
LOCKSTEP_ANYWHERE int64_t job_of(int64_t block, int thread) {
  return block * (kBlockThreads / kWarpLanes) + thread / kWarpLanes;
}

struct Sum {
  static constexpr double kStart = 0;
  template <class T>
  LOCKSTEP_ANYWHERE T operator()(T a, T b) const {
    return a + b;
  }
};

/// Does one lane's part of a warp's work: neighbouring lanes take neighbouring elements.
struct Lane {
  int index;

  template <class Work>
  LOCKSTEP_ANYWHERE void each(int64_t count, const Work& work) const {
    for (int64_t i = index; i < count; i += kWarpLanes) work(i);
  }
  template <class Term, class How>
  LOCKSTEP_ANYWHERE auto reduce(int64_t count, const Term& term, How how) const {
    auto result = static_cast<decltype(term(count))>(How::kStart);
    for (int64_t i = index; i < count; i += kWarpLanes) result = how(result, term(i));
    return result;
  }
};

/// Provides what `kernels::Maths` needs, for one element at a time.
template <class T>
struct Scalar {
  using Element = T;
  using Vector = T;
  LOCKSTEP_ANYWHERE static T expm1(T x) {
    return std::expm1(x > T(40) ? T(40) : x < T(-40) ? T(-40) : x);
  }
};
template <class T>
using Maths = kernels::Maths<Scalar<T>>;

[[noreturn]] void fail_outside_array(int64_t row, int64_t column);

/// A matrix with contiguous rows. Its type is known only at run time, since autocast mixes them;
/// all lanes take the same branch. An optional one is absent when `data` is null.
struct Array {
  enum class Type : uint8_t { kFloat, kDouble, kHalf, kBFloat16 };
  void* data = nullptr;
  Type type = Type::kFloat;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  template <class T>
  LOCKSTEP_ANYWHERE T get(int64_t row, int64_t column) const {
    if (type == Type::kFloat) return at<float>(row, column);
    if (type == Type::kBFloat16) return static_cast<float>(at<c10::BFloat16>(row, column));
    if (type == Type::kHalf) return static_cast<float>(at<c10::Half>(row, column));
    return static_cast<T>(at<double>(row, column));
  }
  template <class T>
  LOCKSTEP_ANYWHERE void set(int64_t row, int64_t column, T value) const {
    if (type == Type::kFloat) {
      at<float>(row, column) = static_cast<float>(value);
    } else if (type == Type::kBFloat16) {
      at<c10::BFloat16>(row, column) = c10::BFloat16(static_cast<float>(value));
    } else if (type == Type::kHalf) {
      at<c10::Half>(row, column) = c10::Half(static_cast<float>(value));
    } else {
      at<double>(row, column) = value;
    }
  }

 private:
  template <class Stored>
  LOCKSTEP_ANYWHERE Stored& at(int64_t row, int64_t column) const {
#ifndef __CUDA_ARCH__
    if (row < 0 || row >= rows || column < 0 || column >= columns) fail_outside_array(row, column);
#endif
    return static_cast<Stored*>(data)[row * stride + column];
  }
};

}  // namespace lockstep::gpu
