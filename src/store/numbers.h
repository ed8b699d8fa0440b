#pragma once

#include <cstdint>

#include "store/item.h"

namespace lockstep {

/// The stored number that stands for 1 in a tensor: 32768 in 16-bit audio, 255 or 65535 in images,
/// and otherwise 1.
constexpr double full_scale(StoreKind kind, Encoding encoding) {
  if (kind == StoreKind::kImage) return encoding == Encoding::kPng16 ? 65535 : 255;
  return kind == StoreKind::kAudio && encoding == Encoding::kInt16 ? 32768 : 1;
}

// These convert `count` stored numbers, which need not be aligned.

/// Gives value * gain + offset, with the same bits on every processor.
void convert_numbers(Encoding encoding, const void* stored, int64_t count, float* out, float gain,
                     float offset);
void convert_numbers(Encoding encoding, const void* stored, int64_t count, double* out,
                     double gain = 1, double offset = 0);
void convert_numbers(Encoding encoding, const void* stored, int64_t count, int64_t* out);

}  // namespace lockstep
