#pragma once

// A transformer block's kernels; see Note [CUDA kernels]. kernels/transformer_operators.h says
// what they do. Activations are [tokens, width]; shifts, scales and gates are [samples, width].

#include "kernels/gpu/warp.h"

namespace lockstep::gpu {

struct Modulate {
  Array input;
  Array shift;
  Array scale;
  Array moments;  ///< [rows, 2]: gets each row's mean, and the reciprocal of its deviation.
  Array output;
  double epsilon = 0;

  int64_t jobs() const { return input.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const int64_t width = input.columns;
    const int64_t sample = row / (input.rows / scale.rows);
    const auto x = [&](int64_t j) { return input.get<T>(row, j); };
    const T mean = warp.reduce(width, x, Sum{}) / T(width);
    const auto square = [&](int64_t j) { return (x(j) - mean) * (x(j) - mean); };
    const T factor = 1 / std::sqrt(warp.reduce(width, square, Sum{}) / T(width) + T(epsilon));
    warp.each(2, [&](int64_t i) { moments.set(row, i, i == 0 ? mean : factor); });
    warp.each(width, [&](int64_t j) {
      output.set(row, j,
                 Maths<T>::modulate(Maths<T>::normalise(x(j), mean, factor),
                                    shift.get<T>(sample, j), scale.get<T>(sample, j)));
    });
  }
};

/// The input of a `Modulate` that has run.
struct Normalised {
  Array input;
  Array moments;

  template <class T>
  LOCKSTEP_ANYWHERE T get(int64_t row, int64_t j) const {
    return Maths<T>::normalise(input.get<T>(row, j), moments.get<T>(row, 0),
                               moments.get<T>(row, 1));
  }
};

struct ModulateBackward {
  Normalised normal;
  Array scale;
  Array given;
  Array to_input;

  int64_t jobs() const { return given.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const int64_t width = given.columns;
    const int64_t sample = row / (given.rows / scale.rows);
    const auto to_normal = [&](int64_t j) {
      return Maths<T>::modulate_backward(given.get<T>(row, j), scale.get<T>(sample, j));
    };
    const auto product = [&](int64_t j) { return to_normal(j) * normal.get<T>(row, j); };
    const T mean = warp.reduce(width, to_normal, Sum{}) / T(width);
    const T radial = warp.reduce(width, product, Sum{}) / T(width);
    const T factor = normal.moments.get<T>(row, 1);
    warp.each(width, [&](int64_t j) {
      to_input.set(
          row, j,
          Maths<T>::normalise_backward(to_normal(j), normal.get<T>(row, j), mean, radial, factor));
    });
  }
};

/// Cuts each sample's tokens and columns into jobs, for sums over the tokens. A job leaves its part
/// of those in a matrix [samples * groups(), width].
struct Patches {
  static constexpr int64_t kTokens = 16;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t width = 0;

  struct Place {
    int64_t sample;
    int64_t part;  ///< Its row among the partial sums.
    int64_t begin;
    int64_t end;
    int64_t left;
    int64_t count;
  };
  LOCKSTEP_ANYWHERE int64_t groups() const { return parts_of(tokens, kTokens); }
  int64_t jobs() const { return samples * groups() * parts_of(width, kWarpLanes); }
  LOCKSTEP_ANYWHERE Place operator[](int64_t job) const {
    const int64_t part = job / parts_of(width, kWarpLanes);
    const int64_t left = job % parts_of(width, kWarpLanes) * kWarpLanes;
    const int64_t sample = part / groups();
    const int64_t begin = sample * tokens + part % groups() * kTokens;
    const int64_t end = at_most(begin + kTokens, (sample + 1) * tokens);
    return {sample, part, begin, end, left, at_most(width - left, kWarpLanes)};
  }
};

struct ModulateSums {
  Patches places;
  Normalised normal;
  Array given;
  Array to_shift;
  Array to_scale;

  int64_t jobs() const { return places.jobs(); }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t job, Warp warp) const {
    const Patches::Place at = places[job];
    warp.each(at.count, [&](int64_t i) {
      const int64_t j = at.left + i;
      T shift_sum = 0;
      T scale_sum = 0;
      for (int64_t row = at.begin; row < at.end; ++row) {
        const T gradient = given.get<T>(row, j);
        shift_sum += gradient;
        scale_sum += gradient * normal.get<T>(row, j);
      }
      to_shift.set(at.part, j, shift_sum);
      to_scale.set(at.part, j, scale_sum);
    });
  }
};

struct AddGated {
  Array input;
  Array gate;
  Array branch;
  Array output;

  int64_t jobs() const { return input.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const int64_t sample = row / (input.rows / gate.rows);
    warp.each(input.columns, [&](int64_t j) {
      output.set(
          row, j,
          Maths<T>::add_gated(input.get<T>(row, j), gate.get<T>(sample, j), branch.get<T>(row, j)));
    });
  }
};

struct AddGatedBackward {
  Patches places;
  Array gate;
  Array branch;
  Array given;
  Array to_gate;
  Array to_branch;

  int64_t jobs() const { return places.jobs(); }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t job, Warp warp) const {
    const Patches::Place at = places[job];
    warp.each(at.count, [&](int64_t i) {
      const int64_t j = at.left + i;
      const T factor = gate.get<T>(at.sample, j);
      T sum = 0;
      for (int64_t row = at.begin; row < at.end; ++row) {
        const T gradient = given.get<T>(row, j);
        sum += gradient * branch.get<T>(row, j);
        to_branch.set(row, j, gradient * factor);
      }
      to_gate.set(at.part, j, sum);
    });
  }
};

/// Writes the GELU of the input or, if `given` is present, the input's gradient.
struct Gelu {
  Array input;
  Array given;
  Array output;

  int64_t jobs() const { return input.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    warp.each(input.columns, [&](int64_t j) {
      const T x = input.get<T>(row, j);
      const T share = Maths<T>::gelu_share(x);
      output.set(row, j,
                 given.data == nullptr
                     ? x * share
                     : given.get<T>(row, j) * Maths<T>::gelu_derivative(x, share));
    });
  }
};

}  // namespace lockstep::gpu
