#pragma once

// Copies the operands of a product into the order in which its tiles read them.

#include <utility>

#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

template <class Target, class T>
class PackLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes, S::kLine, S::max, S::min, S::round_up, S::row;
  using typename S::Vector;

 public:
  static constexpr int64_t kPanel = Target::kTileVectors * kLanes;
  static constexpr int64_t kCopyRows = 8;  // Rows packed together, so that reads stay sequential.

  static void pack(const Matrix& weights, bool transpose, int64_t first_row, const Packed& packed) {
    if (!transpose) {
      const Segment whole{weights, 0};
      return pack_rows({&whole, 1, weights.rows}, 0, weights.rows, 0, first_row, packed);
    }
    for (int64_t column = 0; column < packed.columns; column += kPanel) {
      const int64_t width = panel_width(packed, column);
      const int64_t count = min(width, packed.columns - column);
      T* to = panel(packed, column, first_row);
      if (count < width) std::memset(to, 0, weights.columns * width * sizeof(T));
      transpose_panel(row(weights, column), weights.stride, count, weights.columns, to, width);
    }
  }

  static void transpose_matrix(const Matrix& from, const Matrix& to) {
    constexpr int64_t kBand = 8 * kLine;  // So many of the result's rows stay in the cache.
    for (int64_t left = 0, count = 0; left < from.columns; left += count) {
      count = from.columns - left < 2 * kBand ? from.columns - left : kBand;
      transpose_panel(row(from, 0) + left, from.stride, from.rows, count, row(to, left), to.stride);
    }
  }

  /// Packs the block of `weights` that has the size of `packed`, and its corner at (`top`, `left`).
  static void pack_block(const Unpacked& weights, int64_t top, int64_t left, const Packed& packed) {
    for (int64_t p = 0, start = 0; p < weights.count; ++p) {
      const auto& [matrix, transposed] = weights.first[p];
      const int64_t stop = start + (transposed ? matrix.columns : matrix.rows);
      const int64_t first = max(start, top);
      const int64_t depth = min(stop, top + packed.depth) - first;
      if (depth > 0 && transposed) {
        pack({row(matrix, left) + (first - start), packed.columns, depth, matrix.stride}, true,
             first - top, packed);
      } else if (depth > 0) {
        pack({row(matrix, first - start) + left, depth, packed.columns, matrix.stride}, false,
             first - top, packed);
      }
      start = stop;
    }
  }

  /// Packs `count` rows of `input` from `begin`, and as many columns from `left` as `packed` has.
  static void pack_rows(const Segments& input, int64_t begin, int64_t count, int64_t left,
                        int64_t first_row, const Packed& packed) {
    if (packed.columns % kLanes != 0) {
      const int64_t last = packed.columns / kPanel * kPanel;
      std::memset(panel(packed, last, first_row), 0, count * panel_width(packed, last) * sizeof(T));
    }
    for (int64_t top = 0; top < count; top += kCopyRows) {
      const int64_t rows = min(kCopyRows, count - top);
      const int64_t first_time = (begin + top) % input.length;
      for (int64_t s = 0, start = -left; s < input.count;
           start += input.first[s++].matrix.columns) {
        const T* from[kCopyRows];
        for (int64_t i = 0, time = first_time; i < rows; ++i) {
          from[i] = shifted(input.first[s], begin + top + i, time, input.length);
          time = time + 1 == input.length ? 0 : time + 1;
        }
        const int64_t ahead = 2 * kCopyRows * input.first[s].matrix.stride;
        const int64_t stop = min(start + input.first[s].matrix.columns, packed.columns);
        for (int64_t column = max(start, 0); column < stop;) {
          const int64_t edge = column / kPanel * kPanel;
          const int64_t run = min(edge + kPanel, stop) - column;
          const int64_t width = panel_width(packed, edge);
          T* to = panel(packed, edge, first_row + top) + (column - edge);
          for (int64_t i = 0; i < rows; ++i, to += width) {
            const T* source = from[i] == kZeros ? kZeros : from[i] + (column - start);
            for (int64_t j = 0; j < run; j += kLine) S::prefetch(source, ahead + j);
            copy_run(source, run, to);
          }
          column += run;
        }
      }
    }
  }

  /// Packs `matrix` in strips of `kTileRows` columns. A spare row follows each, so that rows can be
  /// copied as whole vectors, which overlap.
  static void pack_strips(const Matrix& matrix, T* strips) {
    constexpr int64_t kCopied = 8;
    static_assert(kCopied >= kTileRows && kCopied <= 2 * kTileRows);
    const int64_t count = matrix.rows;
    const int64_t stride = matrix.stride;
    const int64_t columns = matrix.columns;
    for (int64_t top = 0; top < count; top += kCopyRows) {
      const int64_t rows = min(kCopyRows, count - top);
      const T* first = row(matrix, top);
      for (int64_t column = 0; column < columns; column += kTileRows) {
        const T* from = first + column;
        T* to = strips + column * (count + 1) + top * kTileRows;
        const int64_t last = columns - column - 1;
        if (column % kLine < kTileRows) {
          for (int64_t k = 0; k < kCopyRows; ++k) S::prefetch(from, (k + 2 * kCopyRows) * stride);
        }
        const auto copy = [&](size_t elements) __attribute__((always_inline)) {
          for (int64_t k = 0; k < kCopyRows; ++k) {
            std::memcpy(to + k * kTileRows, from + k * stride, elements * sizeof(T));
          }
        };
        if (rows == kCopyRows && last >= kTileRows - 1) {
          last >= kCopied - 1 ? copy(kCopied) : copy(kTileRows);
          continue;
        }
        for (int64_t k = 0; k < rows; ++k, from += stride, to += kTileRows) {
          for (int64_t i = 0; i < kTileRows; ++i) to[i] = from[min(i, last)];
        }
      }
    }
  }

  /// Row `index` of a segment, which is at `time` in its sequence.
  static const T* shifted(const Segment& segment, int64_t index, int64_t time, int64_t length) {
    const bool inside = static_cast<uint64_t>(time + segment.shift) < static_cast<uint64_t>(length);
    return inside ? row(segment.matrix, index + segment.shift) : kZeros;
  }

  static int64_t panel_width(const Packed& packed, int64_t column) {
    return min(kPanel, round_up(packed.columns - column, kLanes));
  }
  static T* panel(const Packed& packed, int64_t column, int64_t first_row) {
    return static_cast<T*>(packed.data) + column * packed.depth +
           first_row * panel_width(packed, column);
  }

 private:
  static constexpr T kZeros[kBlockDepth] = {};

  static void copy_run(const T* from, int64_t count, T* to) {
    if (count == kPanel) {
      for (int64_t j = 0; j < kPanel; j += kLanes) S::store(to + j, S::load(from + j));
      return;
    }
    for (int64_t j = 0; j < count; j += kLanes) {
      S::store(to + j, S::load(from + j, count - j), count - j);
    }
  }

  /// to[k][j] = from[j][k], for j below `count` and k below `depth`.
  static void transpose_panel(const T* from, int64_t stride, int64_t count, int64_t depth, T* to,
                              int64_t width) {
    if (count < kLanes || depth < kLanes) {
      for (int64_t j = 0; j < count; ++j) {
        for (int64_t k = 0; k < depth; ++k) to[k * width + j] = from[j * stride + k];
      }
      return;
    }
    // The last square of each side overlaps the one before it.
    for (int64_t top = 0; top < count; top += kLanes) {
      for (int64_t left = 0; left < depth; left += kLanes) {
        const int64_t j = min(top, count - kLanes);
        const int64_t k = min(left, depth - kLanes);
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) {
          square[i] = S::load(from + (j + i) * stride + k);
          S::prefetch(from, (j + i + kLanes) * stride + k);
        }
        transpose<kLanes / 2>(square, std::make_index_sequence<kLanes>{});
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) S::store(to + (k + i) * width + j, square[i]);
      }
    }
  }

  /// Swaps the two off-diagonal quarters of each square of side 2 * kSide, then of smaller ones.
  template <size_t kSide, size_t... kLane>
  [[gnu::always_inline]] static void transpose(Vector (&square)[kLanes],
                                               std::index_sequence<kLane...> lanes) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) {
      if ((i & kSide) != 0) continue;
      const Vector a = square[i];
      const Vector b = square[i + kSide];
      square[i] =
          __builtin_shufflevector(a, b, ((kLane & kSide) != 0 ? kLanes + kLane - kSide : kLane)...);
      square[i + kSide] =
          __builtin_shufflevector(a, b, ((kLane & kSide) != 0 ? kLanes + kLane : kLane + kSide)...);
    }
    if constexpr (kSide > 1) transpose<kSide / 2>(square, lanes);
  }
};

}  // namespace lockstep::kernels
