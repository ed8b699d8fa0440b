#include "kernels/cpu/twister_kernel.h"

#include <algorithm>
#include <cmath>

namespace lockstep::kernels {
namespace {

void twist(Twister& twister) {
  constexpr size_t kWords = Twister::kWords;
  constexpr size_t kLag = 397;
  auto& words = twister.words;
  const auto renew = [&](size_t i, size_t next, size_t lagged) {
    const uint32_t joined = (words[i] & 0x8000'0000U) | (words[next] & 0x7fff'ffffU);
    words[i] = words[lagged] ^ (joined >> 1U) ^ ((0U - (joined & 1U)) & 0x9908'b0dfU);
  };
  // Indices that do not wrap round let the compiler use vectors.
  for (size_t i = 0; i < kWords - kLag; ++i) renew(i, i + 1, i + kLag);
  for (size_t i = kWords - kLag; i < kWords - 1; ++i) renew(i, i + 1, i + kLag - kWords);
  renew(kWords - 1, 0, kLag - 1);
  twister.used = 0;
}

uint32_t tempered(uint32_t word) {
  word ^= word >> 11U;
  word ^= (word << 7U) & 0x9d2c'5680U;
  word ^= (word << 15U) & 0xefc6'0000U;
  return word ^ (word >> 18U);
}

void draw_words(Twister& twister, std::span<uint32_t> draws) {
  while (!draws.empty()) {
    if (twister.used == Twister::kWords) twist(twister);
    const size_t count = std::min(draws.size(), Twister::kWords - twister.used);
    const uint32_t* words = &twister.words[twister.used];
    for (size_t i = 0; i < count; ++i) draws[i] = tempered(words[i]);
    twister.used += count;
    draws = draws.subspan(count);
  }
}

}  // namespace

[[gnu::flatten, gnu::target_clones("avx512f", "avx2", "default")]]
void draw_bernoulli(Twister& twister, double p, std::span<float> mask) {
  constexpr size_t kAtOnce = 1024;
  constexpr int kFractionBits = 53;
  constexpr uint32_t kHighBits = (1U << (kFractionBits - 32U)) - 1;
  const auto limit = static_cast<uint64_t>(std::ceil(std::ldexp(p, kFractionBits)));
  const auto high_limit = static_cast<uint32_t>(limit >> 32U);
  const auto low_limit = static_cast<uint32_t>(limit);
  std::array<uint32_t, 2 * kAtOnce> draws{};
  while (!mask.empty()) {
    const size_t count = std::min(mask.size(), kAtOnce);
    draw_words(twister, std::span(draws).first(2 * count));
    for (size_t i = 0; i < count; ++i) {
      // The sign of the fraction less the limit, with the borrow from its low half.
      const uint32_t borrow = draws[(2 * i) + 1] < low_limit ? 1 : 0;
      const uint32_t difference = (draws[2 * i] & kHighBits) - high_limit - borrow;
      mask[i] = static_cast<float>(static_cast<int32_t>(difference >> 31U));
    }
    mask = mask.subspan(count);
  }
}

}  // namespace lockstep::kernels
