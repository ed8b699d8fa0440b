#pragma once

#include <utility>

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

/// 3x3 convolutions whose groups lie inside a vector. Every lane is weighted where it is, once for
/// each channel of its group, and only the finished sums change lanes.
template <class Target, class T>
class GroupLoops : Simd<Target, T, 32> {
  using S = Simd<Target, T, 32>;
  using S::kLanes, S::load, S::store;
  using typename S::Vector;

 public:
  static void forward(const GroupConvolution& job, int64_t begin, int64_t end) {
    if (job.group == 1) return forward_of<1>(job, begin, end);
    if (job.group == 2) return forward_of<2>(job, begin, end);
    forward_of<4>(job, begin, end);
  }

  static void backward(const GroupConvolution& job, const GroupConvolution& gradients,
                       int64_t rows) {
    if (job.group == 1) return backward_of<1>(job, gradients, rows);
    if (job.group == 2) return backward_of<2>(job, gradients, rows);
    backward_of<4>(job, gradients, rows);
  }

 private:
  static constexpr int kTaps = 9;

  template <int kGroup>
  [[gnu::flatten, gnu::noinline]] static void forward_of(const GroupConvolution& given,
                                                         int64_t begin, int64_t end) {
    const GroupConvolution job = given;  // A copy, which the stores cannot alias.
    const int64_t channels = job.input.channels;
    const T slope = job.finish.slope;
    T* output = at(job.output, begin * job.output_width * channels);
    for (int64_t y = begin; y < end; ++y) {
      for (int64_t x = 0; x < job.output_width; ++x, output += channels) {
        int64_t taps[kTaps];
        find_taps(job, y, x, taps);
        for (int64_t c = 0; c < channels; c += kLanes) {
          Vector sums[kGroup] = {};
          const T* weight = at(job.weights, c);
          for (const int64_t tap : taps) {
            const Vector value = load(at(job.input.data, tap + c));
            for (int j = 0; j < kGroup; ++j, weight += channels) sums[j] += value * load(weight);
          }
          Vector total = load(at(job.finish.bias, c));
#pragma GCC unroll 4
          for (int j = 0; j < kGroup; ++j) total += exchanged(sums[j], j);
          store(output + c, total < 0 ? total * slope : total);
        }
      }
    }
  }

  template <int kGroup>
  [[gnu::flatten, gnu::noinline]] static void backward_of(const GroupConvolution& given,
                                                          const GroupConvolution& given_gradients,
                                                          int64_t rows) {
    const GroupConvolution job = given;
    const GroupConvolution gradients = given_gradients;
    const int64_t channels = job.input.channels;
    const T slope = job.finish.slope;
    for (int64_t y = 0, pixel = 0; y < rows; ++y) {
      for (int64_t x = 0; x < job.output_width; ++x, pixel += channels) {
        int64_t taps[kTaps];
        find_taps(job, y, x, taps);
        for (int64_t c = 0; c < channels; c += kLanes) {
          Vector total = load(at(gradients.output, pixel + c));
          if (slope != 1) total = load(at(job.output, pixel + c)) > 0 ? total : total * slope;
          add(at(gradients.finish.bias, c), total);
          Vector sums[kGroup];
#pragma GCC unroll 4
          for (int j = 0; j < kGroup; ++j) sums[j] = exchanged(total, j);
          int64_t weight = c;
          for (const int64_t tap : taps) {
            const Vector value = load(at(job.input.data, tap + c));
            Vector gradient{};
            for (int j = 0; j < kGroup; ++j, weight += channels) {
              gradient += sums[j] * load(at(job.weights, weight));
              add(at(gradients.weights, weight), sums[j] * value);
            }
            add(at(gradients.input.data, tap + c), gradient);
          }
        }
      }
    }
  }

  static T* at(void* data, int64_t offset) { return static_cast<T*>(data) + offset; }
  static void add(T* to, Vector value) { store(to, load(to) + value); }

  static void find_taps(const GroupConvolution& job, int64_t y, int64_t x, int64_t* taps) {
    const Window& input = job.input;
    for (int i = 0; i < kTaps; ++i) {
      const int64_t row = input.rows[y * job.stride + i / 3];
      taps[i] = (row * input.width + input.columns[x * job.stride + i % 3]) * input.channels;
    }
  }

  /// Lane i of the result is lane i xor `mask` of `value`.
  static Vector exchanged(Vector value, int mask) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Vector{value[kLane ^ mask]...};
    }(std::make_integer_sequence<int, kLanes>{});
  }
};

}  // namespace lockstep::kernels
