#pragma once

#include "kernels/cpu/product_loops.h"

namespace lockstep::kernels {

/// The weights are [keys, queries], so a softmax runs down the columns and adds across no lanes.
template <class Target, class T>
class AttentionLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes, S::load, S::round_up, S::row, S::store;
  using typename S::Vector;
  using M = Maths<S>;
  using Products = ProductLoops<Target, T>;

 public:
  static void forward(const Attention& job, const Matrix& output) {
    const Matrix weights = square(job, job.weights);
    multiply_transposed(job.key, job.query, weights, job.scratch);
    const T scale = scale_of(job);
    for (int64_t j = 0; j < weights.columns; j += kLanes)
      softmax(weights, j, scale, static_cast<T*>(job.log_totals));
    if (output.data != nullptr) correlate(weights, job.value, output, job.scratch);
  }

  static void backward(const Attention& job, const Matrix& to_output, const Matrix& to_query,
                       const Matrix& to_key, const Matrix& to_value) {
    const Matrix weights = square(job, job.weights);
    const Matrix to_scores = square(job, job.scratch);
    T* scratch = row(to_scores, to_scores.rows);
    multiply(weights, to_output, to_value, scratch);
    multiply_transposed(job.value, to_output, to_scores, scratch);
    const T scale = scale_of(job);
    for (int64_t j = 0; j < weights.columns; j += kLanes) {
      Vector along{};
      for (int64_t k = 0; k < weights.rows; ++k) {
        along += load(row(weights, k) + j) * load(row(to_scores, k) + j);
      }
      for (int64_t k = 0; k < weights.rows; ++k) {
        T* target = row(to_scores, k) + j;
        store(target, M::softmax_backward(load(target), load(row(weights, k) + j), along, scale));
      }
    }
    multiply(to_scores, job.query, to_key, scratch);
    correlate(to_scores, job.key, to_query, scratch);
  }

 private:
  static Matrix square(const Attention& job, void* data) {
    return {data, job.key.rows, job.key.rows, round_up(job.key.rows, kMaxLanes)};
  }
  static T scale_of(const Attention& job) {
    return T(job.scale != 0 ? job.scale : 1 / __builtin_sqrt(static_cast<double>(job.key.columns)));
  }

  static void softmax(const Matrix& scores, int64_t column, T scale, T* log_totals) {
    const int64_t stride = scores.stride;
    T* const first = row(scores, 0) + column;
    const T* const end = first + scores.rows * stride;
    Vector top = load(first);
    for (const T* at = first; at != end; at += stride) top = load(at) > top ? load(at) : top;
    Vector total{};
    for (T* at = first; at != end; at += stride) {
      const Vector power = S::exp((load(at) - top) * scale);
      total += power;
      store(at, power);
    }
    for (int64_t i = 0; log_totals != nullptr && i < S::min(kLanes, scores.columns - column); ++i)
      log_totals[column + i] = T(top[i] * scale + __builtin_log(total[i]));
    const Vector share = T(1) / total;
    for (T* at = first; at != end; at += stride) store(at, load(at) * share);
  }

  static void multiply(const Matrix& left, const Matrix& right, const Matrix& output,
                       void* scratch) {
    const Packed packed{scratch, right.rows, right.columns};
    PackLoops<Target, T>::pack(right, false, 0, packed);
    const Segment whole{left, 0};
    Products::multiply({&whole, 1, left.rows}, packed, {}, output, 0, left.rows);
  }

  /// This also writes zeros to the output's padding, up to whole vectors.
  static void multiply_transposed(const Matrix& left, const Matrix& right, const Matrix& output,
                                  void* scratch) {
    Packed packed{scratch, right.columns, right.rows};
    PackLoops<Target, T>::pack(right, true, 0, packed);
    packed.columns = round_up(packed.columns, kLanes);
    const Segment whole{left, 0};
    Products::multiply({&whole, 1, left.rows}, packed, {}, output, 0, left.rows);
  }

  static void correlate(const Matrix& left, const Matrix& right, const Matrix& output,
                        void* scratch) {
    const Segment whole{right, 0};
    Products::correlate(left, {&whole, 1, right.rows}, output, nullptr, /*add=*/false, scratch);
  }
};

template <class Target, class T>
class ModulationLoops : NarrowSimd<Target, T> {
  using S = NarrowSimd<Target, T>;
  using S::kLanes, S::load, S::row, S::store;
  using typename S::Vector;
  using M = Maths<S>;

 public:
  static void forward(const Modulation& job, const Matrix& output) {
    const auto* shift = static_cast<const T*>(job.shift);
    const auto* scale = static_cast<const T*>(job.scale);
    const int64_t columns = output.columns;
    for (int64_t r = 0; r < output.rows; ++r) {
      const Normalised x(job, r);
      T* result = row(output, r);
      for (int64_t j = 0, n = columns; n > 0; j += kLanes, n -= kLanes) {
        store(result + j, M::modulate(x.at(j, n), load(shift + j, n), load(scale + j, n)), n);
      }
    }
  }

  static void backward(const Modulation& job, const Matrix& gradient, const Matrix& addend,
                       void* to_shift, void* to_scale) {
    const auto* scale = static_cast<const T*>(job.scale);
    const int64_t columns = gradient.columns;
    auto* shift_sums = static_cast<T*>(std::memset(to_shift, 0, columns * sizeof(T)));
    auto* scale_sums = static_cast<T*>(std::memset(to_scale, 0, columns * sizeof(T)));
    for (int64_t r = 0; r < gradient.rows; ++r) {
      const Normalised x(job, r);
      T* result = row(gradient, r);
      const T* rest = row(addend, r);
      Vector total{};
      Vector along{};
      for (int64_t j = 0, n = columns; n > 0; j += kLanes, n -= kLanes) {
        const Vector given = load(result + j, n);
        const Vector normal = x.at(j, n);
        const Vector to_normal = M::modulate_backward(given, load(scale + j, n));
        store(shift_sums + j, load(shift_sums + j, n) + given, n);
        store(scale_sums + j, load(scale_sums + j, n) + given * normal, n);
        store(result + j, to_normal, n);
        total += to_normal;
        along += to_normal * normal;
      }
      const T mean = S::sum(total) / T(columns);
      const T radial = S::sum(along) / T(columns);
      for (int64_t j = 0, n = columns; n > 0; j += kLanes, n -= kLanes) {
        const Vector to_input =
            M::normalise_backward(load(result + j, n), x.at(j, n), mean, radial, x.factor);
        store(result + j, to_input + load(rest + j, n), n);
      }
    }
  }

 private:
  /// One row of the input, normalised to mean 0 and variance 1.
  struct Normalised {
    [[gnu::always_inline]] Normalised(const Modulation& job, int64_t index)
        : values(row(job.input, index)) {
      const int64_t columns = job.input.columns;
      Vector total{};
      for (int64_t j = 0; j < columns; j += kLanes) total += load(values + j, columns - j);
      mean = S::sum(total) / T(columns);
      Vector squares{};
      int64_t j = 0;
      for (; j + kLanes <= columns; j += kLanes) {
        squares += (load(values + j) - mean) * (load(values + j) - mean);
      }
      T sum = S::sum(squares);
      for (; j < columns; ++j) sum += (values[j] - mean) * (values[j] - mean);
      factor = T(1 / __builtin_sqrt(sum / T(columns) + job.epsilon));
    }
    Vector at(int64_t j, int64_t count) const {
      return M::normalise(load(values + j, count), mean, factor);
    }

    const T* values;
    T mean;
    T factor;
  };
};

template <class Target, class T>
class BranchLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes, S::load, S::row, S::store;
  using typename S::Vector;
  using M = Maths<S>;

 public:
  static void add_gated(const Matrix& input, const void* gate, const Matrix& branch,
                        const Matrix& output) {
    const auto* gates = static_cast<const T*>(gate);
    for (int64_t r = 0; r < output.rows; ++r) {
      const T* base = row(input, r);
      const T* added = row(branch, r);
      T* result = row(output, r);
      for (int64_t j = 0, n = output.columns; n > 0; j += kLanes, n -= kLanes) {
        store(result + j, M::add_gated(load(base + j, n), load(gates + j, n), load(added + j, n)),
              n);
      }
    }
  }

  static void add_gated_backward(const Matrix& to_output, const void* gate, const Matrix& branch,
                                 const Matrix& to_branch, void* to_gate) {
    const auto* gates = static_cast<const T*>(gate);
    auto* sums = static_cast<T*>(std::memset(to_gate, 0, branch.columns * sizeof(T)));
    for (int64_t r = 0; r < branch.rows; ++r) {
      const T* gradient = row(to_output, r);
      const T* added = row(branch, r);
      T* result = row(to_branch, r);
      for (int64_t j = 0, n = branch.columns; n > 0; j += kLanes, n -= kLanes) {
        const Vector given = load(gradient + j, n);
        store(sums + j, given * load(added + j, n) + load(sums + j, n), n);
        store(result + j, given * load(gates + j, n), n);
      }
    }
  }

  static void gelu(const Matrix& values, const Matrix& derivatives) {
    for (int64_t r = 0; r < values.rows; ++r) {
      T* value = row(values, r);
      T* derivative = derivatives.data != nullptr ? row(derivatives, r) : nullptr;
      for (int64_t j = 0, n = values.columns; n > 0; j += kLanes, n -= kLanes) {
        const Vector x = load(value + j, n);
        const Vector share = M::gelu_share(x);
        store(value + j, x * share, n);
        if (derivative != nullptr) store(derivative + j, M::gelu_derivative(x, share), n);
      }
    }
  }

  static void gelu_backward(const Matrix& gradient, const Matrix& derivatives) {
    for (int64_t r = 0; r < gradient.rows; ++r) {
      const T* derivative = row(derivatives, r);
      T* result = row(gradient, r);
      for (int64_t j = 0, n = gradient.columns; n > 0; j += kLanes, n -= kLanes) {
        store(result + j, load(result + j, n) * load(derivative + j, n), n);
      }
    }
  }
};

}  // namespace lockstep::kernels
