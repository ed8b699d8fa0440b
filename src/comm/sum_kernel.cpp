#include "comm/sum_kernel.h"

#include <algorithm>

namespace lockstep {
namespace {

// Small enough that only the first touch of each block leaves the innermost caches.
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

}  // namespace

void sum_parts(const SumPlan& plan, const std::vector<std::byte*>& parts, size_t bytes,
               bool is_double, int64_t divisor, std::byte* result) {
  if (is_double) {
    sum_typed(plan, parts, bytes, static_cast<double>(divisor), result);
  } else {
    sum_typed(plan, parts, bytes, static_cast<float>(divisor), result);
  }
}

}  // namespace lockstep
