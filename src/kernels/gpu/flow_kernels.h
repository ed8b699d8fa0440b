#pragma once

// FloWaveNet's kernels; see Note [CUDA kernels]. kernels/flow_operators.h says what they do.

#include "kernels/gpu/warp.h"

namespace lockstep::gpu {

struct Gate {
  Array sums;
  Array addend;
  Array active;  ///< Optional: gets the tanh and the sigmoid.
  Array output;

  int64_t jobs() const { return output.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const int64_t width = output.columns;
    const auto sum = [&](int64_t j) { return sums.get<T>(row, j) + addend.get<T>(row, j); };
    warp.each(width, [&](int64_t j) {
      const auto gates = Maths<T>::activate({sum(j), sum(width + j)});
      output.set(row, j, Maths<T>::gated(gates));
      if (active.data == nullptr) return;
      active.set(row, j, gates.filter);
      active.set(row, width + j, gates.gate);
    });
  }
};

struct GateBackward {
  Array active;
  Array given;
  Array to_sums;

  int64_t jobs() const { return given.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const int64_t width = given.columns;
    warp.each(width, [&](int64_t j) {
      const auto gradients = Maths<T>::gated_backward(
          {active.get<T>(row, j), active.get<T>(row, width + j)}, given.get<T>(row, j));
      to_sums.set(row, j, gradients.filter);
      to_sums.set(row, width + j, gradients.gate);
    });
  }
};

/// Takes `steps` [rows, channels] to `taps` [rows, 3 * channels], or if `adjoint` the other way.
struct Taps {
  Array steps;
  Array taps;
  int64_t length = 1;
  int64_t dilation = 1;
  bool adjoint = false;

  int64_t jobs() const { return steps.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const int64_t width = steps.columns;
    const int64_t time = row % length;
    const auto shifted = [&](const Array& from, int64_t shift, int64_t column) {
      return time + shift >= 0 && time + shift < length ? from.get<T>(row + shift, column) : T(0);
    };
    warp.each(width, [&](int64_t j) {
      T total = 0;
      for (int64_t tap = 0; tap < 3; ++tap) {
        if (adjoint) {
          total += shifted(taps, (1 - tap) * dilation, tap * width + j);
        } else {
          taps.set(row, tap * width + j, shifted(steps, (tap - 1) * dilation, j));
        }
      }
      if (adjoint) steps.set(row, j, total);
    });
  }
};

/// Cuts matrices [batch * 2 * half, time] into jobs: a stretch of one channel of each half.
struct Stretches {
  static constexpr int64_t kLength = 256;
  int64_t batch = 0;
  int64_t half = 0;
  int64_t time = 0;

  struct Place {
    int64_t first;  ///< The rows of the channel in the two halves.
    int64_t second;
    int64_t start;
    int64_t count;
  };
  int64_t jobs() const { return batch * half * parts_of(time, kLength); }
  LOCKSTEP_ANYWHERE Place operator[](int64_t job) const {
    const int64_t channel = job / parts_of(time, kLength);
    const int64_t start = job % parts_of(time, kLength) * kLength;
    const int64_t first = channel / half * 2 * half + channel % half;
    return {first, first + half, start, at_most(time - start, kLength)};
  }
};

struct Coupling {
  Stretches places;
  Array input;
  Array affine;
  Array output;
  Array log_determinants;  ///< [jobs, 1]

  int64_t jobs() const { return places.jobs(); }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t job, Warp warp) const {
    const Stretches::Place at = places[job];
    const auto transform = [&](int64_t i) {
      const int64_t t = at.start + i;
      const T log_factor = -affine.get<T>(at.first, t);
      const T centred = input.get<T>(at.second, t) - affine.get<T>(at.second, t);
      output.set(at.first, t, centred * std::exp(log_factor));
      output.set(at.second, t, input.get<T>(at.first, t));
      return log_factor;
    };
    const T total = warp.reduce(at.count, transform, Sum{});
    warp.each(1, [&](int64_t i) { log_determinants.set(job, i, total); });
  }
};

struct CouplingBackward {
  Stretches places;
  Array affine;
  Array output;
  Array to_output;
  Array to_log_determinant;  ///< [1, 1]
  Array to_input;
  Array to_affine;

  int64_t jobs() const { return places.jobs(); }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t job, Warp warp) const {
    const Stretches::Place at = places[job];
    const T each = to_log_determinant.get<T>(0, 0);
    warp.each(at.count, [&](int64_t i) {
      const int64_t t = at.start + i;
      const T given = to_output.get<T>(at.first, t);
      const T to_centred = given * std::exp(-affine.get<T>(at.first, t));
      to_input.set(at.first, t, to_output.get<T>(at.second, t));
      to_input.set(at.second, t, to_centred);
      to_affine.set(at.first, t, -(given * output.get<T>(at.first, t) + each));
      to_affine.set(at.second, t, -to_centred);
    });
  }
};

/// Describes a weight-normalised matrix; see `NormedMatrix` in kernels/weight_norm.h.
struct NormedRows {
  Array direction;
  Array gain;
  const int32_t* order = nullptr;

  LOCKSTEP_ANYWHERE int64_t source(int64_t column) const {
    return order != nullptr ? order[column] : column;
  }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE T length(int64_t row, Warp warp) const {
    const auto square = [&](int64_t j) {
      const T value = direction.get<T>(row, j);
      return value * value;
    };
    return std::sqrt(warp.reduce(direction.columns, square, Sum{}));
  }
};

struct NormWeight {
  NormedRows norm;
  Array weight;

  int64_t jobs() const { return weight.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const T factor = norm.gain.get<T>(row, 0) / norm.length<T>(row, warp);
    warp.each(weight.columns, [&](int64_t j) {
      weight.set(row, j, norm.direction.get<T>(row, norm.source(j)) * factor);
    });
  }
};

struct NormWeightBackward {
  NormedRows norm;
  Array given;
  Array to_direction;  ///< May be `given` if there is no order.
  Array to_gain;

  int64_t jobs() const { return given.rows; }
  template <class T, class Warp>
  LOCKSTEP_ANYWHERE void run(int64_t row, Warp warp) const {
    const auto direction = [&](int64_t j) { return norm.direction.get<T>(row, norm.source(j)); };
    const auto product = [&](int64_t j) { return given.get<T>(row, j) * direction(j); };
    const T size = norm.length<T>(row, warp);
    const T along = warp.reduce(given.columns, product, Sum{}) / size;
    const T radial = along / size;
    const T factor = norm.gain.get<T>(row, 0) / size;
    warp.each(1, [&](int64_t i) { to_gain.set(row, i, along); });
    warp.each(given.columns, [&](int64_t j) {
      to_direction.set(
          row, norm.source(j),
          Maths<T>::direction_backward(given.get<T>(row, j), direction(j), radial, factor));
    });
  }
};

}  // namespace lockstep::gpu
