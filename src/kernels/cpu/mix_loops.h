#pragma once

#include "kernels/cpu/tile.h"

namespace lockstep::kernels {

/// Small linear combinations of rows: the transforms of a fast convolution.
template <class Target, class T>
class MixLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes;
  using typename S::Vector;
  static constexpr int kSlots = Mixing::kMaxSlots;

 public:
  static void mix(const Mixing& mixing, const Groups& from, const Groups& to,
                  const Epilogue& epilogue, int64_t begin, int64_t end) {
    const bool plain = epilogue.bias == nullptr && epilogue.addend.data == nullptr &&
                       epilogue.scale == 1 && !epilogue.relu && epilogue.mask.data == nullptr;
    for (int64_t group = begin; group < end; ++group) {
      int64_t sources[kSlots];
      int64_t targets[kSlots];
      locate(from, group, mixing.inputs, sources);
      locate(to, group, mixing.outputs, targets);
      // Absent slots are dropped, so that the inner loop need not test for them.
      Terms terms;
      for (int j = 0; j < mixing.inputs; ++j) {
        if (sources[j] < 0) continue;
        for (int i = 0; i < kSlots; ++i) terms.factors[terms.count][i] = T(mixing.factors[i][j]);
        terms.rows[terms.count++] = S::row(from.matrix, sources[j]);
      }
      if (plain) {
        mix_group(terms, targets, to.matrix, Epilogue{});
      } else {
        mix_group(terms, targets, to.matrix, epilogue);
      }
    }
  }

 private:
  struct Terms {
    int count = 0;
    const T* rows[kSlots];
    T factors[kSlots][kSlots];
  };

  /// The row of each of a group's slots; -1 outside the sequence and from `slots` on.
  static void locate(const Groups& groups, int64_t index, int slots, int64_t (&rows)[kSlots]) {
    const int64_t group = groups.first + index;
    const int64_t within = group % groups.per_sequence();
    const int64_t start = group / groups.per_sequence() * groups.length;
    const int64_t step = groups.dilation;
    int64_t time = (within / step * groups.size + groups.origin) * step + within % step;
    for (int i = 0; i < kSlots; ++i, time += step) {
      rows[i] = i < slots && time >= 0 && time < groups.length ? start + time : -1;
    }
  }

  /// The last two arguments are copies, which the stores cannot alias.
  [[gnu::always_inline]] static void mix_group(const Terms& terms, const int64_t (&targets)[kSlots],
                                               const Matrix output, const Epilogue epilogue) {
    for (int64_t column = 0; column < output.columns; column += kLanes) {
      const int64_t count = output.columns - column;
      Vector sums[kSlots] = {};
      for (int j = 0; j < terms.count; ++j) {
        const Vector value = S::load(terms.rows[j] + column, count);
#pragma GCC unroll 8
        for (int i = 0; i < kSlots; ++i) sums[i] += terms.factors[j][i] * value;
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSlots; ++i) {
        if (targets[i] >= 0)
          finish_vector<S, T>(sums[i], epilogue, output, targets[i], column, count);
      }
    }
  }
};

}  // namespace lockstep::kernels
