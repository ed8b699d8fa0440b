#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace lockstep {

/// The most axes that a file may give an array, as in HDF5.
inline constexpr size_t kMaxAxes = 32;

/// Returns the bytes of an array whose shape a file states, or none if no array has that shape. An
/// empty axis does not excuse the others, whose strides must still be computed.
inline std::optional<int64_t> bytes_of_shape(int64_t element_size, std::span<const int64_t> shape) {
  if (shape.size() > kMaxAxes) return std::nullopt;
  int64_t bytes = element_size;
  bool empty = false;
  for (const int64_t side : shape) {
    empty = empty || side == 0;
    if (side < 0 || (side > 0 && __builtin_mul_overflow(bytes, side, &bytes))) return std::nullopt;
  }
  return empty ? 0 : bytes;
}

}  // namespace lockstep
