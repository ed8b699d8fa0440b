#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

/// Checkpoints record this version. Test vectors pin every function here and the sample order built
/// on them: a change to any result needs a new version, with the old one kept for old runs.
inline constexpr int kRandomVersion = 1;

/// The SplitMix64 finaliser (Steele, Lea and Flood, 2014): a bijection that mixes all bits.
constexpr uint64_t mix_bits(uint64_t z) {
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31U);
}

/// Names one source of randomness. Randomness is a function of its key and never state, so it is
/// the same on any rank and after any resume: `Key(seed).fold("crop").fold(position)`.
class Key {
 public:
  constexpr Key() = default;
  constexpr explicit Key(int64_t seed) : bits_(mix_bits(static_cast<uint64_t>(seed) + kStep)) {}

  constexpr Key fold(int64_t number) const {
    Key folded;
    folded.bits_ = mix_bits((bits_ ^ Key(number).bits_) + (bits_ << 17U) + kStep);
    return folded;
  }
  Key fold(std::string_view text) const;

  constexpr uint64_t bits() const { return bits_; }
  /// Returns the key's `index`-th 64 random bits.
  constexpr uint64_t draw(uint64_t index) const { return mix_bits(bits_ + ((index + 1) * kStep)); }

  friend constexpr bool operator==(Key, Key) = default;

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15ULL;
  uint64_t bits_ = 0;
};

/// A generator that gives a key's draws one after another.
class Random {
 public:
  explicit Random(Key key) : key_(key) {}

  uint64_t bits() { return key_.draw(drawn_++); }
  /// Draws uniformly from [0, 1).
  double uniform() { return static_cast<double>(bits() >> 11U) * 0x1p-53; }
  /// Draws uniformly from low..high, both included.
  int64_t integer(int64_t low, int64_t high);
  double normal();

 private:
  Key key_;
  uint64_t drawn_ = 0;
};

/// Returns element `index` of the key's shuffle of 0..size-1, in constant time and memory.
int64_t permuted(Key key, int64_t index, int64_t size);

}  // namespace lockstep
