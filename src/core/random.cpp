#include "core/random.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "core/text_hash.h"

namespace lockstep {

Key Key::fold(std::string_view text) const {
  return fold(static_cast<int64_t>(text_hash(text)));
}

int64_t Random::integer(int64_t low, int64_t high) {
  if (high < low) fail("cannot draw an integer from the empty range {}..{}", low, high);
  const uint64_t count = static_cast<uint64_t>(high) - static_cast<uint64_t>(low) + 1;
  // The remainder's bias is count / 2^64, far below anything a run can observe.
  return static_cast<int64_t>(static_cast<uint64_t>(low) + (count == 0 ? bits() : bits() % count));
}

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

// A Feistel network permutes the next power of four; walking its cycle until the value is in range
// restricts that to 0..size-1. Tiny networks mix badly, hence the floor on the width.
int64_t permuted(Key key, int64_t index, int64_t size) {
  if (index < 0 || index >= size) fail("position {} is outside a shuffle of {}", index, size);
  constexpr uint64_t kRounds = 8;
  const auto limit = static_cast<uint64_t>(size);
  const unsigned half = std::max(3U, (static_cast<unsigned>(std::bit_width(limit - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  while (true) {
    uint64_t left = value >> half;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t mixed = left ^ (key.draw((right * kRounds) + round) & mask);
      left = right;
      right = mixed;
    }
    value = (left << half) | right;
    if (value < limit) return static_cast<int64_t>(value);
  }
}

}  // namespace lockstep
