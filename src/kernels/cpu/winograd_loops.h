#pragma once

// The transforms of F(4x4, 3x3), which computes a 3x3 convolution with a quarter of the
// multiplications (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
// The points are 0, ±5/8, ±3/2 and infinity, whose powers stay nearer 1 than the usual ±1 and ±2.

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

template <class S>
class WinogradLoops : S {
  using T = typename S::Element;
  using S::kLanes, S::load, S::store;
  using typename S::Vector;

 public:
  [[gnu::flatten]] static void weights(const Planes& taps, const Planes& points, int64_t count) {
    const Row from(taps, 0);
    const Row to(points, 0);
    for (int64_t c = 0; c < count; c += kLanes) {
      both_ways<3, 6, from_taps>([&](int i) { return load(from[i] + c); },
                                 [&](int i, Vector value) { store(to[i] + c, value); });
    }
  }

  [[gnu::flatten]] static void weights_backward(const Planes& taps, const Planes& points,
                                                int64_t count) {
    const Row from(points, 0);
    const Row to(taps, 0);
    for (int64_t c = 0; c < count; c += kLanes) {
      both_ways<6, 3, to_taps>([&](int i) { return load(from[i] + c); },
                               [&](int i, Vector value) { store(to[i] + c, value); });
    }
  }

  [[gnu::flatten]] static void input(const Window& input, const Tiles& tiles,
                                     const Planes& points) {
    const T* maps = static_cast<const T*>(input.data);
    const int64_t channels = input.channels;
    for (int64_t t = 0; t < tiles.count; ++t) {
      const Pixels<6> at(input, tiles, t);
      const Row to(points, t);
      for (int64_t c = 0; c < channels; c += kLanes) {
        both_ways<6, 6, from_inputs>(
            [&](int i) { return at[i] < 0 ? Vector{} : load(maps + c + at[i]); },
            [&](int i, Vector value) { store(to[i] + c, value); });
      }
    }
  }

  [[gnu::flatten]] static void input_backward(const Window& gradient, const Tiles& tiles,
                                              const Planes& points) {
    T* maps = static_cast<T*>(gradient.data);
    const int64_t channels = gradient.channels;
    for (int64_t t = 0; t < tiles.count; ++t) {
      const Pixels<6> at(gradient, tiles, t);
      const Row from(points, t);
      for (int64_t c = 0; c < channels; c += kLanes) {
        both_ways<6, 6, to_inputs>([&](int i) { return load(from[i] + c); },
                                   [&](int i, Vector value) {
                                     if (at[i] >= 0) add(maps + c + at[i], value);
                                   });
      }
    }
  }

  [[gnu::flatten]] static void output(const Window& output, const Finish& finish,
                                      const Tiles& tiles, const Planes& points) {
    T* maps = static_cast<T*>(output.data);
    const T* biases = static_cast<const T*>(finish.bias);
    const int64_t channels = output.channels;
    const T slope = finish.slope;
    for (int64_t t = 0; t < tiles.count; ++t) {
      const Pixels<4> at(output, tiles, t);
      const Row from(points, t);
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vector bias = biases == nullptr ? Vector{} : load(biases + c);
        both_ways<6, 4, to_outputs>([&](int i) { return load(from[i] + c); },
                                    [&](int i, Vector value) {
                                      if (at[i] < 0) return;
                                      value += bias;
                                      store(maps + c + at[i], value < 0 ? value * slope : value);
                                    });
      }
    }
  }

  [[gnu::flatten]] static void output_backward(const Window& gradient, const void* output,
                                               const Finish& finish, const Tiles& tiles,
                                               const Planes& points) {
    const T* maps = static_cast<const T*>(gradient.data);
    const T* signs = finish.slope == 1 ? maps : static_cast<const T*>(output);
    T* biases = static_cast<T*>(finish.bias);
    const int64_t channels = gradient.channels;
    const T slope = finish.slope;
    for (int64_t t = 0; t < tiles.count; ++t) {
      const Pixels<4> at(gradient, tiles, t);
      const Row to(points, t);
      for (int64_t c = 0; c < channels; c += kLanes) {
        Vector sum{};
        const auto read = [&](int i) {
          if (at[i] < 0) return Vector{};
          Vector value = load(maps + c + at[i]);
          value = load(signs + c + at[i]) > 0 ? value : value * slope;
          sum += value;
          return value;
        };
        both_ways<4, 6, from_outputs>(read, [&](int i, Vector value) { store(to[i] + c, value); });
        if (biases != nullptr) add(biases + c, sum);
      }
    }
  }

 private:
  static constexpr T kA = 0.625;
  static constexpr T kB = 1.5;
  static constexpr T kAA = kA * kA;
  static constexpr T kBB = kB * kB;
  // Lagrange's denominators at 0, ±a and ±b, inverted.
  static constexpr T kAt0 = 1 / (kAA * kBB);
  static constexpr T kAtA = 1 / (2 * kAA * (kAA - kBB));
  static constexpr T kAtB = 1 / (2 * kBB * (kBB - kAA));

  /// One row of each plane.
  struct Row {
    Row(const Planes& planes, int64_t row)
        : first(static_cast<T*>(planes.data) + row * planes.row_stride),
          stride(planes.plane_stride) {}
    T* operator[](int plane) const { return first + plane * stride; }
    T* first;
    int64_t stride;
  };

  /// Where each pixel of a tile starts in the maps; negative if the window shows nothing there.
  template <int kSide>
  struct Pixels {
    Pixels(const Window& window, const Tiles& tiles, int64_t index) {
      const int64_t band = (tiles.first + index) / tiles.across;
      const int64_t* rows = window.rows + band % tiles.down * kWinogradSide;
      const int64_t* columns =
          window.columns + (tiles.first + index) % tiles.across * kWinogradSide;
      const int64_t top = band / tiles.down * window.height;
      for (int y = 0; y < kSide; ++y) {
        const int64_t start = (top + rows[y]) * window.width;
        for (int x = 0; x < kSide; ++x) {
          offsets[y * kSide + x] =
              (rows[y] | columns[x]) < 0 ? -1 : (start + columns[x]) * window.channels;
        }
      }
    }
    int64_t operator[](int i) const { return offsets[i]; }
    int64_t offsets[kSide * kSide];
  };

  static void add(T* to, Vector value) { store(to, load(to) + value); }

  /// Applies a transform to the rows and then the columns of a square, numbered row by row.
  template <int kFrom, int kTo, void (*kTransform)(const Vector*, Vector*), class Read, class Write>
  [[gnu::always_inline]] static void both_ways(const Read& read, const Write& write) {
    Vector half[kFrom][kTo];
    Vector from[kFrom];
    Vector to[kTo];
#pragma GCC unroll 1
    for (int y = 0; y < kFrom; ++y) {
#pragma GCC unroll 6
      for (int x = 0; x < kFrom; ++x) from[x] = read(y * kFrom + x);
      kTransform(from, half[y]);
    }
#pragma GCC unroll 1
    for (int x = 0; x < kTo; ++x) {
#pragma GCC unroll 6
      for (int y = 0; y < kFrom; ++y) from[y] = half[y][x];
      kTransform(from, to);
#pragma GCC unroll 6
      for (int y = 0; y < kTo; ++y) write(y * kTo + x, to[y]);
    }
  }

  static void plus_minus(Vector even, Vector odd, Vector* pair) {
    pair[0] = even + odd;
    pair[1] = even - odd;
  }

  static void from_taps(const Vector* g, Vector* m) {
    m[0] = g[0] * kAt0;
    plus_minus((g[0] + g[2] * kAA) * kAtA, g[1] * (kA * kAtA), m + 1);
    plus_minus((g[0] + g[2] * kBB) * kAtB, g[1] * (kB * kAtB), m + 3);
    m[5] = g[2];
  }

  static void to_taps(const Vector* m, Vector* g) {
    const Vector even_a = (m[1] + m[2]) * kAtA;
    const Vector even_b = (m[3] + m[4]) * kAtB;
    g[0] = m[0] * kAt0 + even_a + even_b;
    g[1] = (m[1] - m[2]) * (kA * kAtA) + (m[3] - m[4]) * (kB * kAtB);
    g[2] = m[5] + even_a * kAA + even_b * kBB;
  }

  static void from_inputs(const Vector* d, Vector* m) {
    m[0] = d[4] - d[2] * (kAA + kBB) + d[0] * (kAA * kBB);
    plus_minus(d[4] - d[2] * kBB, (d[3] - d[1] * kBB) * kA, m + 1);
    plus_minus(d[4] - d[2] * kAA, (d[3] - d[1] * kAA) * kB, m + 3);
    m[5] = d[5] - d[3] * (kAA + kBB) + d[1] * (kAA * kBB);
  }

  static void to_inputs(const Vector* m, Vector* d) {
    const Vector even_a = m[1] + m[2];
    const Vector even_b = m[3] + m[4];
    const Vector odd_a = (m[1] - m[2]) * kA;
    const Vector odd_b = (m[3] - m[4]) * kB;
    d[0] = m[0] * (kAA * kBB);
    d[1] = m[5] * (kAA * kBB) - odd_a * kBB - odd_b * kAA;
    d[2] = m[0] * -(kAA + kBB) - even_a * kBB - even_b * kAA;
    d[3] = odd_a + odd_b - m[5] * (kAA + kBB);
    d[4] = m[0] + even_a + even_b;
    d[5] = m[5];
  }

  static void to_outputs(const Vector* m, Vector* y) {
    const Vector even_a = m[1] + m[2];
    const Vector even_b = m[3] + m[4];
    const Vector odd_a = (m[1] - m[2]) * kA;
    const Vector odd_b = (m[3] - m[4]) * kB;
    y[0] = m[0] + even_a + even_b;
    y[1] = odd_a + odd_b;
    y[2] = even_a * kAA + even_b * kBB;
    y[3] = m[5] + odd_a * kAA + odd_b * kBB;
  }

  static void from_outputs(const Vector* y, Vector* m) {
    m[0] = y[0];
    plus_minus(y[0] + y[2] * kAA, (y[1] + y[3] * kAA) * kA, m + 1);
    plus_minus(y[0] + y[2] * kBB, (y[1] + y[3] * kBB) * kB, m + 3);
    m[5] = y[3];
  }
};

/// Uses the target's widest vectors where they divide the channels, which changes no bit.
template <class Target, class T>
struct WidestWinogradLoops {
  using Wide = WinogradLoops<Simd<Target, T>>;
  using Narrow = WinogradLoops<NarrowSimd<Target, T>>;
  static bool fits(int64_t channels) { return channels % Simd<Target, T>::kLanes == 0; }

  static void weights(const Planes& taps, const Planes& points, int64_t count) {
    (fits(count) ? Wide::weights : Narrow::weights)(taps, points, count);
  }
  static void weights_backward(const Planes& taps, const Planes& points, int64_t count) {
    (fits(count) ? Wide::weights_backward : Narrow::weights_backward)(taps, points, count);
  }
  static void input(const Window& maps, const Tiles& tiles, const Planes& points) {
    (fits(maps.channels) ? Wide::input : Narrow::input)(maps, tiles, points);
  }
  static void input_backward(const Window& maps, const Tiles& tiles, const Planes& points) {
    (fits(maps.channels) ? Wide::input_backward : Narrow::input_backward)(maps, tiles, points);
  }
  static void output(const Window& maps, const Finish& finish, const Tiles& tiles,
                     const Planes& points) {
    (fits(maps.channels) ? Wide::output : Narrow::output)(maps, finish, tiles, points);
  }
  static void output_backward(const Window& maps, const void* output, const Finish& finish,
                              const Tiles& tiles, const Planes& points) {
    (fits(maps.channels) ? Wide::output_backward : Narrow::output_backward)(maps, output, finish,
                                                                            tiles, points);
  }
};

}  // namespace lockstep::kernels
