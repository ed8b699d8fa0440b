#include "comm/sum_kernel.h"

#include <algorithm>
#include <array>
#include <bit>

namespace lockstep {
namespace {

// A block is small enough that only its first touch leaves the innermost caches.
constexpr size_t kBlockBytes = 8192;

template <class T>
void add(T* __restrict into, const T* __restrict from, size_t count) {
  for (size_t i = 0; i < count; ++i) into[i] += from[i];
}

template <class T>
void sum_typed(const SumPlan& plan, const std::vector<std::byte*>& parts, size_t bytes, T divisor,
               std::byte* result) {
  for (size_t offset = 0; offset < bytes; offset += kBlockBytes) {
    const size_t count = std::min(kBlockBytes, bytes - offset) / sizeof(T);
    const auto block = [offset](std::byte* part) { return reinterpret_cast<T*>(part + offset); };
    for (const auto [into, from] : plan.additions) {
      add(block(parts[into]), block(parts[from]), count);
    }
    T* sum = block(parts[0]);
    if (divisor != 1) {
      for (size_t i = 0; i < count; ++i) sum[i] /= divisor;
    }
    if (result != parts[0]) std::copy_n(sum, count, block(result));
  }
}

float widened(uint16_t half) {
  return std::bit_cast<float>(uint32_t{half} << 16);
}

uint16_t narrowed(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  // Rounding could carry a NaN's payload into an infinity or a zero.
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<uint16_t>((is_nan ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1U)) >>
                               16);
}

}  // namespace

void sum_parts(const SumPlan& plan, const std::vector<std::byte*>& parts, size_t bytes,
               bool is_double, int64_t divisor, std::byte* result) {
  if (is_double) {
    sum_typed(plan, parts, bytes, static_cast<double>(divisor), result);
  } else {
    sum_typed(plan, parts, bytes, static_cast<float>(divisor), result);
  }
}

[[gnu::target_clones("avx2", "default")]]
void to_bfloat16(const float* from, size_t count, uint16_t* into) {
  for (size_t i = 0; i < count; ++i) into[i] = narrowed(from[i]);
}

[[gnu::target_clones("avx2", "default")]]
void from_bfloat16(const uint16_t* from, size_t count, float* into) {
  for (size_t i = 0; i < count; ++i) into[i] = widened(from[i]);
}

[[gnu::target_clones("avx2", "default")]]
void sum_bfloat16(const std::vector<std::byte*>& parts, size_t count, int64_t divisor,
                  uint16_t* result) {
  std::array<float, kBlockBytes / sizeof(float)> sum{};
  for (size_t begin = 0; begin < count; begin += sum.size()) {
    const size_t length = std::min(sum.size(), count - begin);
    const auto block = [&](size_t part) {
      return reinterpret_cast<uint16_t*>(parts[part]) + begin;
    };
    from_bfloat16(block(0), length, sum.data());
    for (size_t part = 1; part < parts.size(); ++part) {
      const uint16_t* term = block(part);
      for (size_t i = 0; i < length; ++i) sum[i] += widened(term[i]);
    }
    if (divisor != 1) {
      for (size_t i = 0; i < length; ++i) sum[i] /= static_cast<float>(divisor);
    }
    to_bfloat16(sum.data(), length, result + begin);
  }
}

}  // namespace lockstep
