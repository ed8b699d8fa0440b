#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep::kernels {

/// The state of MT19937 (Matsumoto and Nishimura, 1998), which is PyTorch's generator on the CPU.
struct Twister {
  static constexpr size_t kWords = 624;
  std::array<uint32_t, kWords> words{};
  size_t used = kWords;  ///< How many of the words have been drawn.
};

/// Sets each element to 1 with probability `p`, and otherwise to 0. As in ATen, `p` is compared
/// with the fraction that the low 53 bits of two draws make.
void draw_bernoulli(Twister& twister, double p, std::span<float> mask);

}  // namespace lockstep::kernels
