#pragma once

// Note [instruction sets]. Every loop is a template on a `Target` that its source file declares in
// an anonymous namespace, and calls nothing that is not inlined. So the linker can never replace a
// portable function by a copy compiled with wider instructions.

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/maths.h"

namespace lockstep::kernels {

/// Vectors of `kBytes` bytes, in the compiler's portable notation.
template <class Target, class T, int kBytes = Target::kVectorBytes>
struct Simd {
  using Element = T;
  using Integer = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Vector [[gnu::vector_size(kBytes)]] = T;
  using Bits [[gnu::vector_size(kBytes)]] = Integer;
  static constexpr int64_t kLanes = kBytes / sizeof(T);
  static constexpr int64_t kLine = 64 / sizeof(T);  ///< Elements in a cache line.

  static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
  static int64_t max(int64_t a, int64_t b) { return a < b ? b : a; }
  static int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
  static T* row(const Matrix& matrix, int64_t index) {
    return static_cast<T*>(matrix.data) + index * matrix.stride;
  }

  /// Returns the address of the element `offset` after `base`, which need not exist.
  [[gnu::always_inline]] static uintptr_t address(const T* base, int64_t offset) {
    return reinterpret_cast<uintptr_t>(base) + offset * sizeof(T);
  }
  /// Asks for a line to be brought to the L2 cache.
  [[gnu::always_inline]] static void prefetch(uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array.
    __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
  }
  [[gnu::always_inline]] static void prefetch(const T* base, int64_t offset) {
    prefetch(address(base, offset));
  }

  static Vector all(T value) { return value - Vector{}; }
  static Vector load(const T* from) {
    Vector value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  static void store(T* to, Vector value) { std::memcpy(to, &value, sizeof value); }

  /// These touch at most `count` elements; the other lanes read as zero.
  static Vector load(const T* from, int64_t count) {
    if (count >= kLanes) [[likely]] {
      return load(from);
    }
    T lanes[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : 0;
    return load(lanes);
  }
  static void store(T* to, Vector value, int64_t count) {
    if (count >= kLanes) [[likely]] {
      return store(to, value);
    }
    T lanes[kLanes];
    store(lanes, value);
    for (int64_t i = 0; i < kLanes; ++i) {
      if (i < count) to[i] = lanes[i];
    }
  }

  static T sum(Vector value) {
    T total = 0;
    for (int64_t i = 0; i < kLanes; ++i) total += value[i];
    return total;
  }

  /// exp(x) - 1 to a few units in the last place, with x clamped to +-40. NaN stays NaN.
  static Vector expm1(Vector x) { return exp_minus(x, 1); }
  /// exp(x) likewise, but 0 below -40.
  static Vector exp(Vector x) { return all(-40) > x ? Vector{} : exp_minus(x, 0); }

 private:
  [[gnu::always_inline]] static Vector exp_minus(Vector x, T offset) {
    constexpr bool kSingle = sizeof(T) == 4;
    constexpr int kMantissa = kSingle ? 23 : 52;
    constexpr int kDegree = kSingle ? 7 : 13;
    // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
    constexpr T kRounder = T(Integer{3} << (kMantissa - 1)) + (kSingle ? 127 : 1023);
    x = all(40) < x ? all(40) : x;
    x = all(-40) > x ? all(-40) : x;
    const Vector rounded = x * T(1.4426950408889634) + kRounder;
    const Vector n = rounded - kRounder;
    const Vector r = x - n * T(0.693145751953125) - n * T(1.4286068203094173e-6);
    const auto power = __builtin_bit_cast(Vector, __builtin_bit_cast(Bits, rounded) << kMantissa);
    return power * (r * taylor<1, kDegree>(r, 1)) + (power - offset);
  }

  /// The sum of r^(k - kFrom) / k! for k from kFrom to kTo, given 1 / kFrom!.
  template <int kFrom, int kTo>
  [[gnu::always_inline]] static Vector taylor(Vector r, double coefficient) {
    if constexpr (kFrom == kTo) {
      return all(T(coefficient));
    } else {
      return taylor<kFrom + 1, kTo>(r, coefficient / (kFrom + 1)) * r + T(coefficient);
    }
  }
};

/// These vectors suit loops that add across lanes, or whose rows are often short.
template <class Target, class T>
using NarrowSimd = Simd<Target, T, (Target::kVectorBytes < 32 ? Target::kVectorBytes : 32)>;

}  // namespace lockstep::kernels
