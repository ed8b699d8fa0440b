#pragma once

#include <utility>

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

/// A vector holds neighbouring outputs of one row. Their places are held as numbers of type `T`.
template <class Target, class T>
class PoolLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::all, S::kLanes, S::load, S::max, S::min, S::row, S::store;
  using typename S::Vector;

 public:
  static void max_pool(const Pooling& job) {
    const Matrix input = job.input;
    const Matrix output = job.output;
    const int64_t size = job.size;
    const int64_t padding = job.padding;
    const int64_t width = pooling_row(input.columns, size);
    T* const padded = static_cast<T*>(job.scratch);
    for (int64_t y = 0; y < input.rows; ++y)
      std::memcpy(padded + y * width + padding, row(input, y), input.columns * sizeof(T));
    Vector lanes;
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = T(2 * i);
    for (int64_t y = 0; y < output.rows; ++y) {
      const int64_t top = max(2 * y - padding, 0);
      const int64_t bottom = min(2 * y - padding + size, input.rows);
      for (int64_t x = 0; x < output.columns; x += kLanes) {
        const Vector left = lanes + T(2 * x - padding);
        Vector best = all(-__builtin_inff());
        Vector place = (left < 0 ? Vector{} : left) + T(top * input.columns);
        for (int64_t i = top; i < bottom; ++i) {
          for (int64_t j = 0; j < size; ++j) {
            const Vector value =
                evens(padded + i * width + 2 * x + j, std::make_index_sequence<kLanes>{});
            // As in ATen, the first greatest wins, or the last NaN.
            const auto wins =
                (value > best) | (value != value);  // NOLINT(misc-redundant-expression)
            best = wins ? value : best;
            place = wins ? left + T(i * input.columns + j) : place;
          }
        }
        write(job, y * output.columns + x, best, place);
      }
    }
  }

 private:
  template <size_t... kLane>
  [[gnu::always_inline]] static Vector evens(const T* from,
                                             std::index_sequence<kLane...> /*lanes*/) {
    return __builtin_shufflevector(load(from), load(from + kLanes), (2 * kLane)...);
  }

  /// Lanes beyond a row's end fall on the next row, which is written later.
  [[gnu::always_inline]] static void write(const Pooling& job, int64_t at, Vector best,
                                           Vector place) {
    const int64_t room = job.output.rows * job.output.columns - at;
    store(static_cast<T*>(job.output.data) + at, best, room);
    int64_t* const places = job.places + at;
    if (room >= kLanes) {
      for (int64_t i = 0; i < kLanes; ++i) places[i] = static_cast<int32_t>(place[i]);
    } else {
      for (int64_t i = 0; i < room; ++i) places[i] = static_cast<int32_t>(place[i]);
    }
  }
};

/// A vector holds some channels of one pixel.
template <class Target, class T>
class ChannelsLastPoolLoops : NarrowSimd<Target, T> {
  using S = NarrowSimd<Target, T>;
  using S::all, S::kLanes, S::load, S::max, S::min, S::store;
  using typename S::Vector;
  static_assert(kChannelUnit % kLanes == 0);

 public:
  static void forward(const Pooling& job) {
    const T* const input = static_cast<const T*>(job.input.data);
    T* const output = static_cast<T*>(job.output.data);
    int64_t* const places = job.places;
    const int64_t channels = job.channels;
    for_each_window(job, [=](const Window& window, int64_t at, int64_t c) {
      Vector best = all(-__builtin_inff());
      Vector place = all(T(window.top * window.width + window.left));
      window.each([&](int64_t pixel) {
        const Vector value = load(input + pixel * channels + c);
        S::prefetch(input, (pixel + 2 * window.width) * channels + c);
        const auto wins = (value > best) | (value != value);  // NOLINT(misc-redundant-expression)
        best = wins ? value : best;
        place = wins ? all(T(pixel)) : place;
      });
      store(output + at, best);
      for (int64_t i = 0; i < kLanes; ++i) places[at + i] = static_cast<int32_t>(place[i]);
    });
  }

  static void backward(const Pooling& job) {
    T* const input = static_cast<T*>(job.input.data);
    const T* const output = static_cast<const T*>(job.output.data);
    const int64_t* const places = job.places;
    const int64_t channels = job.channels;
    std::memset(input, 0, job.input.rows * job.input.columns * channels * sizeof(T));
    for_each_window(job, [=](const Window& window, int64_t at, int64_t c) {
      T found[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) found[i] = T(static_cast<int32_t>(places[at + i]));
      const Vector place = load(found);
      const Vector given = load(output + at);
      window.each([&](int64_t pixel) {
        T* const sum = input + pixel * channels + c;
        store(sum, load(sum) + (place == T(pixel) ? given : Vector{}));
      });
    });
  }

 private:
  struct Window {
    int64_t top, bottom, left, right, width;

    template <class Work>
    [[gnu::always_inline]] void each(const Work& work) const {
      for (int64_t y = top; y < bottom; ++y) {
        for (int64_t x = left; x < right; ++x) work(y * width + x);
      }
    }
  };

  /// Calls `work(window, offset in the output, first channel)` for each vector of the output.
  template <class Work>
  [[gnu::flatten]] static void for_each_window(const Pooling job, const Work work) {
    for (int64_t y = 0, at = 0; y < job.output.rows; ++y) {
      for (int64_t x = 0; x < job.output.columns; ++x) {
        const int64_t top = 2 * y - job.padding;
        const int64_t left = 2 * x - job.padding;
        const Window window{max(top, 0), min(top + job.size, job.input.rows), max(left, 0),
                            min(left + job.size, job.input.columns), job.input.columns};
        for (int64_t c = 0; c < job.channels; c += kLanes, at += kLanes) work(window, at, c);
      }
    }
  }
};

}  // namespace lockstep::kernels
