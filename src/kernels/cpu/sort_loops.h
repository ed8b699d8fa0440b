#pragma once

// Batcher's bitonic network ("Sorting networks and their applications", 1968), with one channel in
// each lane. It has no branch on the data and never moves a value between lanes.

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

template <class Target, class T>
class SortLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes;
  using typename S::Vector;
  using Integer = std::make_signed_t<typename S::Integer>;
  using Integers [[gnu::vector_size(sizeof(Vector)), gnu::may_alias]] = Integer;

 public:
  static void forward(const ChannelSort& job) {
    for (int64_t c = 0; c < job.channels; c += kLanes) {
      job.order == nullptr ? sort_lanes<Key>(job, c) : sort_lanes<KeyAndPixel>(job, c);
    }
  }

  static void backward(const ChannelSort& given) {
    const ChannelSort job = given;  // A copy, which the stores cannot alias.
    T* lanes = static_cast<T*>(job.scratch);
    for (int64_t c = 0; c < job.channels; c += kLanes) {
      const int64_t count = S::min(kLanes, job.channels - c);
      const T* from = static_cast<const T*>(job.from) + c;
      const Integer* order = static_cast<const Integer*>(job.order) + c * job.pixels;
      for (int64_t i = 0; i < job.pixels; ++i, from += job.stride, order += kLanes) {
        __builtin_prefetch(from + kAhead * job.stride);
        for (int64_t j = 0; j < count; ++j) lanes[order[j] * kLanes + j] = from[j];
      }
      T* to = static_cast<T*>(job.to) + c;
      for (int64_t i = 0; i < job.pixels; ++i, to += job.stride) {
        __builtin_prefetch(to + kAhead * job.stride, 1);
        S::store(to, S::load(lanes + i * kLanes, count), count);
      }
    }
  }

 private:
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr auto kPadding = Integer(~typename S::Integer{0} >> 1);  // Above every key.
  static constexpr int64_t kAhead = 16;    // Pixels to prefetch, which the hardware would miss.
  static constexpr int64_t kCached = 256;  // Items that the first-level cache holds.

  struct Key {
    Integers key;
    void order_with(Key& other) {
      const Integers least = key < other.key ? key : other.key;
      other.key = key < other.key ? other.key : key;
      key = least;
    }
  };

  struct KeyAndPixel : Key {
    Integers pixel;
    void order_with(KeyAndPixel& other) {
      const Integers change = (pixel ^ other.pixel) & (this->key > other.key);
      pixel ^= change;
      other.pixel ^= change;
      Key::order_with(other);
    }
  };

  /// Turns a float's bits into an integer of the same rank, and back.
  static Integers flipped(Integers bits) { return bits ^ ((bits >> (kBits - 1)) & kPadding); }

  template <class Item>
  static void sort_lanes(const ChannelSort& given, int64_t channel) {
    constexpr bool kTracked = std::is_same_v<Item, KeyAndPixel>;
    const ChannelSort job = given;
    const int64_t length = sort_length(job.pixels);
    const int64_t count = job.channels - channel;
    auto* items = static_cast<Item*>(job.scratch);
    const T* from = static_cast<const T*>(job.from) + channel;
    for (int64_t i = 0; i < length; ++i) {
      items[i].key = Integers{} + kPadding;
      if constexpr (kTracked) items[i].pixel = Integers{} + Integer(i);
      if (i >= job.pixels) continue;
      __builtin_prefetch(from + (i + kAhead) * job.stride);
      const Vector value = S::load(from + i * job.stride, count);
      const Integers key = flipped(__builtin_bit_cast(Integers, value));
      // NOLINTNEXTLINE(misc-redundant-expression): false for NaN.
      items[i].key = value == value ? key : Integers{} + (kPadding - 1);
    }
    sort(items, length, true);
    T* to = static_cast<T*>(job.to) + channel;
    for (int64_t i = 0; i < job.pixels; ++i, to += job.stride) {
      __builtin_prefetch(to + kAhead * job.stride, 1);
      S::store(to, __builtin_bit_cast(Vector, flipped(items[i].key)), count);
      if constexpr (kTracked) {
        std::memcpy(static_cast<Integer*>(job.order) + channel * job.pixels + i * kLanes,
                    &items[i].pixel, sizeof(Integers));
      }
    }
  }

  template <class Item>
  [[gnu::noinline]] static void sort(Item* items, int64_t length, bool rising) {
    if (length == 8) return in_registers<8>(items, 1, rising, sort_eight<Item>);
    sort(items, length / 2, true);
    sort(items + length / 2, length / 2, false);
    merge(items, length, rising);
  }

  /// Sorts a sequence that rises and then falls, by up to three stages of the network a pass.
  template <class Item>
  [[gnu::noinline]] static void merge(Item* items, int64_t length, bool rising) {
    if (length > kCached) {
      pass<8>(items, length, length, rising);
      for (int i = 0; i < 8; ++i) merge(items + i * (length / 8), length / 8, rising);
      return;
    }
    int64_t span = length;
    for (; span >= 8; span /= 8) pass<8>(items, length, span, rising);
    if (span == 4) pass<4>(items, length, span, rising);
    if (span == 2) pass<2>(items, length, span, rising);
  }

  /// Splits each run of `span` items into `kWays` bitonic runs, which are in order.
  template <int kWays, class Item>
  [[gnu::always_inline]] static void pass(Item* items, int64_t length, int64_t span, bool rising) {
    const int64_t step = span / kWays;
    for (Item* run = items; run < items + length; run += span) {
      for (int64_t i = 0; i < step; ++i) {
        in_registers<kWays>(run + i, step, rising, merge_few<kWays, Item>);
      }
    }
  }

  /// A falling network is the rising one, over the same items from last to first.
  template <int kCount, class Item, class Network>
  [[gnu::always_inline]] static void in_registers(Item* first, int64_t step, bool rising,
                                                  const Network& network) {
    if (!rising) {
      first += (kCount - 1) * step;
      step = -step;
    }
    Item held[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) copy(first[i * step], held[i]);
    network(held);
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) copy(held[i], first[i * step]);
  }

  /// Copies whole vectors, since a structure's assignment may move smaller pieces.
  template <class Item>
  [[gnu::always_inline]] static void copy(const Item& from, Item& to) {
    to.key = from.key;
    if constexpr (std::is_same_v<Item, KeyAndPixel>) to.pixel = from.pixel;
  }

  template <int kCount, class Item>
  [[gnu::always_inline]] static void merge_few(Item* items) {
    if constexpr (kCount > 1) {
#pragma GCC unroll 4
      for (int i = 0; i < kCount / 2; ++i) items[i].order_with(items[i + kCount / 2]);
      merge_few<kCount / 2>(items);
      merge_few<kCount / 2>(items + kCount / 2);
    }
  }

  template <class Item>
  [[gnu::always_inline]] static void sort_eight(Item* items) {
    constexpr int kPairs[][2] = {{0, 1}, {2, 3}, {0, 2}, {1, 3}, {1, 2}, {4, 5}, {6, 7},
                                 {4, 6}, {5, 7}, {5, 6}, {0, 4}, {2, 6}, {2, 4}, {1, 5},
                                 {3, 7}, {3, 5}, {1, 2}, {3, 4}, {5, 6}};
#pragma GCC unroll 19
    for (const auto& [low, high] : kPairs) items[low].order_with(items[high]);
  }
};

}  // namespace lockstep::kernels
