#pragma once

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

/// The gated activation of WaveNet.
template <class Target, class T>
class GateLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes, S::load, S::row, S::store;
  using typename S::Vector;
  using M = Maths<S>;

 public:
  [[gnu::flatten]] static void forward(const Matrix& gates, const Matrix& output) {
    const int64_t width = output.columns;
    for (int64_t r = 0; r < output.rows; ++r) {
      T* filter = row(gates, r);
      T* gate = filter + width;
      T* product = row(output, r);
      for (int64_t j = 0; j < width; j += kLanes) {
        const int64_t count = width - j;
        const auto active = M::activate({load(filter + j, count), load(gate + j, count)});
        store(filter + j, active.filter, count);
        store(gate + j, active.gate, count);
        store(product + j, M::gated(active), count);
      }
    }
  }

  static void backward(const Matrix& gates, const Matrix& output, const Matrix& gates_gradient) {
    const int64_t width = output.columns;
    for (int64_t r = 0; r < output.rows; ++r) {
      const T* saved = row(gates, r);
      T* product = row(output, r);
      T* result = row(gates_gradient, r);
      for (int64_t j = 0; j < width; j += kLanes) {
        const int64_t count = width - j;
        const typename M::Gates active{load(saved + j, count), load(saved + width + j, count)};
        const auto gradients = M::gated_backward(active, load(product + j, count));
        store(result + j, gradients.filter, count);
        store(result + width + j, gradients.gate, count);
        store(product + j, M::gated(active), count);
      }
    }
  }
};

template <class Target, class T>
class WeightNormLoops : NarrowSimd<Target, T> {
  using S = NarrowSimd<Target, T>;
  using S::kLanes, S::load, S::row, S::store;
  using typename S::Vector;

 public:
  static void forward(const WeightNorm& norm, const Matrix& weight) {
    const int64_t columns = weight.columns;
    for (int64_t r = 0; r < weight.rows; ++r) {
      const T* __restrict direction = row(norm.direction, r);
      T* __restrict result = row(weight, r);
      const T factor = static_cast<const T*>(norm.gain)[r] / length(direction, columns);
      if (const int32_t* order = norm.order) {
        for (int64_t j = 0; j < columns; ++j) result[j] = direction[order[j]] * factor;
      } else {
        for (int64_t j = 0; j < columns; ++j) result[j] = direction[j] * factor;
      }
    }
  }

  static void backward(const WeightNorm& norm, const Matrix& gradient, void* gain_gradient,
                       void* scratch) {
    const int64_t columns = gradient.columns;
    for (int64_t r = 0; r < gradient.rows; ++r) {
      const T* direction = row(norm.direction, r);
      T* result = row(gradient, r);
      T* given = result;
      if (const int32_t* order = norm.order) {
        given = static_cast<T*>(scratch);
        for (int64_t j = 0; j < columns; ++j) given[order[j]] = result[j];
      }
      const T size = length(direction, columns);
      const T along = dot(given, direction, columns) / size;
      const T factor = static_cast<const T*>(norm.gain)[r] / size;
      const T radial = along / size;
      static_cast<T*>(gain_gradient)[r] = along;
      for (int64_t j = 0; j < columns; j += kLanes) {
        const int64_t count = columns - j;
        store(result + j,
              Maths<S>::direction_backward(load(given + j, count), load(direction + j, count),
                                           radial, factor),
              count);
      }
    }
  }

 private:
  static T dot(const T* a, const T* b, int64_t count) {
    Vector sums[4] = {};
    int64_t j = 0;
    for (; j + 4 * kLanes <= count; j += 4 * kLanes) {
      for (int i = 0; i < 4; ++i) sums[i] += load(a + j + i * kLanes) * load(b + j + i * kLanes);
    }
    for (; j < count; j += kLanes) sums[0] += load(a + j, count - j) * load(b + j, count - j);
    return S::sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  static T length(const T* row, int64_t count) { return T(__builtin_sqrt(dot(row, row, count))); }
};

/// Output row t lies between two input frames: `(t + factor / 2) / factor`, which it sees through
/// the kernel's column `(t + factor / 2) % factor`, and the one before, `factor` columns further.
template <class Target, class T>
class UpsamplingLoops : NarrowSimd<Target, T> {
  using S = NarrowSimd<Target, T>;
  using S::kLanes, S::load, S::max, S::min, S::row, S::store;
  using typename S::Vector;
  static constexpr int kTaps = 6;  // Tap i is the kernel's row i / 2, on the frame i % 2 back.

 public:
  static void forward(const Upsampling& given) {
    const Upsampling job = given;  // A copy, which the stores cannot alias.
    const auto* weight = static_cast<const T*>(job.weight);
    const T bias = *static_cast<const T*>(job.bias);
    const T slope = job.slope;
    for (int64_t frame = 0; frame <= job.input.rows; ++frame) {
      const Span span(job, frame);
      for (int64_t j = 0; j < job.output.columns; j += kLanes) {
        Vector inputs[kTaps];
        for (int i = 0; i < kTaps; ++i) inputs[i] = load(span.tap(i) + j);
        for (int64_t k = span.begin; k < span.end; ++k) {
          Vector sum = S::all(bias);
          for (int i = 0; i < kTaps; ++i) sum += weight[i * job.factor + k] * inputs[i];
          store(row(job.output, span.origin + k) + j, sum < 0 ? sum * slope : sum,
                job.output.columns - j);
        }
      }
    }
  }

  static void backward(const Upsampling& given, const Matrix& output_gradient,
                       const Matrix& input_gradient, void* gradients) {
    const Upsampling job = given;
    const auto* weight = static_cast<const T*>(job.weight);
    const T slope = job.slope;
    const int64_t pitch = Span::pitch_of(job);
    const int64_t weights = kTaps * job.factor;
    T* spread = static_cast<T*>(job.scratch) + 2 * pitch;  // The gradient of each tap's input.
    T* partial = spread + kTaps * pitch;                   // A vector a weight, and the bias's.
    std::memset(partial, 0, (weights + 1) * sizeof(Vector));
    for (int64_t frame = 0; frame <= job.input.rows; ++frame) {
      const Span span(job, frame);
      Vector bias_sum{};
      for (int64_t j = 0; j < job.output.columns; j += kLanes) {
        const int64_t count = job.output.columns - j;
        Vector sums[kTaps] = {};
        for (int64_t k = span.begin; k < span.end; ++k) {
          Vector gradient = load(row(output_gradient, span.origin + k) + j, count);
          const Vector output = load(row(job.output, span.origin + k) + j, count);
          gradient = output > 0 ? gradient : gradient * slope;
          bias_sum += gradient;
          for (int i = 0; i < kTaps; ++i) {
            T* total = partial + (i * job.factor + k) * kLanes;
            store(total, load(total) + gradient * load(span.tap(i) + j));
            sums[i] += weight[i * job.factor + k] * gradient;
          }
        }
        for (int i = 0; i < kTaps; ++i) store(spread + i * pitch + j, sums[i]);
      }
      store(partial + weights * kLanes, load(partial + weights * kLanes) + bias_sum);
      add_taps(job, frame, spread, input_gradient);
    }
    for (int64_t w = 0; w <= weights; ++w) {
      static_cast<T*>(gradients)[w] = S::sum(load(partial + w * kLanes));
    }
  }

 private:
  /// The output rows between `frame` and the one before, and zero-padded copies of those two.
  struct Span {
    Span(const Upsampling& job, int64_t frame)
        : origin(frame * job.factor - job.factor / 2),
          begin(max(0, -origin)),
          end(min(job.factor, job.output.rows - origin)),
          pitch(pitch_of(job)),
          padded(static_cast<T*>(job.scratch)) {
      std::memset(padded, 0, 2 * pitch * sizeof(T));
      const int64_t low = max(0, job.first_band - 1);
      const int64_t high = min(job.input.columns, job.first_band + job.output.columns + 1);
      for (int back = 0; back < 2; ++back) {
        if (frame < back || frame - back == job.input.rows) continue;
        std::memcpy(padded + back * pitch + (low - job.first_band + 1),
                    row(job.input, frame - back) + low, (high - low) * sizeof(T));
      }
    }
    static int64_t pitch_of(const Upsampling& job) { return job.output.columns + 2 * kMaxLanes; }
    const T* tap(int i) const { return padded + i % 2 * pitch + 2 - i / 2; }

    int64_t origin;  ///< The output row of the kernel's column 0.
    int64_t begin;
    int64_t end;
    int64_t pitch;
    T* padded;
  };

  static void add_taps(const Upsampling& job, int64_t frame, const T* spread, const Matrix& to) {
    for (int i = 0; i < kTaps; ++i, spread += Span::pitch_of(job)) {
      if (frame < i % 2 || frame - i % 2 == to.rows) continue;
      const int64_t offset = job.first_band + 1 - i / 2;
      const int64_t end = min(job.output.columns, to.columns - offset);
      T* __restrict target = row(to, frame - i % 2);
      for (int64_t j = max(0, -offset); j < end; ++j) target[offset + j] += spread[j];
    }
  }
};

}  // namespace lockstep::kernels
