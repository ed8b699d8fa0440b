#pragma once

// Matrix products, blocked after Goto and van de Geijn ("Anatomy of High-Performance Matrix
// Multiplication", 2008). The right-hand side is packed into panels one tile wide, of which a block
// stays in the L2 cache while the left-hand rows pass by. Those are read where they lie, through a
// pointer each, so a convolution's taps and padding cost no copy (Dukhan, "The Indirect Convolution
// Algorithm", 2019).

#include "nn/kernels/tile.h"

namespace lockstep::kernels {

template <class Target, class T>
class ProductLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes, S::kLine, S::max, S::min, S::round_up, S::row;

 public:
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

  static void multiply(const Segments& input, const Packed& weights, const Epilogue& epilogue,
                       const Matrix& output, int64_t begin, int64_t end) {
    const int64_t depth = even_share(weights.depth, kBlockDepth, 1);
    const int64_t width = even_share(weights.columns, kBlockColumns, kPanel);
    for (int64_t left = 0; left < weights.columns; left += width) {
      const int64_t right = min(left + width, weights.columns);
      for (Block block; block.end < weights.depth;) {
        block.advance(input, depth);
        const int64_t share = round_up(block.widest * kPanel / (right - left), kLine);
        const Epilogue step =
            partial(epilogue, output, block.begin == 0, block.end == weights.depth);
        for (int64_t top = begin; top < end; top += kTileRows) {
          const int64_t rows = min(kTileRows, end - top);
          block.point_at(top, rows, input.length);
          for (int64_t column = left; column < right; column += kPanel) {
            block.prefetch_next((column - left) * share / kPanel, share);
            run_tile(block, panel(weights, column, block.begin), step, output, top, rows, column,
                     min(kPanel, right - column));
          }
        }
      }
    }
  }

  static void correlate(const Matrix& gradient, const Segments& input, const Matrix& output,
                        void* sums, bool add, void* scratch) {
    const int64_t depth = even_share(gradient.rows, kBlockDepth, 1);
    const int64_t width = even_share(output.columns, kBlockColumns, kPanel);
    T* strips = static_cast<T*>(scratch) + kBlockDepth * kBlockColumns;
    if (sums != nullptr && !add) std::memset(sums, 0, gradient.columns * sizeof(T));
    for (int64_t begin = 0; begin < gradient.rows; begin += depth) {
      const int64_t count = min(depth, gradient.rows - begin);
      pack_strips(gradient, begin, count, strips);
      if (sums != nullptr) add_rows(gradient, begin, count, static_cast<T*>(sums));
      for (int64_t left = 0; left < output.columns; left += width) {
        const Packed block{scratch, count, min(width, output.columns - left)};
        pack_rows(input, begin, count, left, 0, block);
        const Matrix part{row(output, 0) + left, output.rows, block.columns, output.stride};
        const Epilogue step = partial({}, part, begin == 0 && !add, false);
        for (int64_t top = 0; top < output.rows; top += kTileRows) {
          for (int64_t column = 0; column < block.columns; column += kPanel) {
            run_tile(Strip{strips + top * count, count}, panel(block, column, 0), step, part, top,
                     min(kTileRows, output.rows - top), column,
                     min(kPanel, block.columns - column));
          }
        }
      }
    }
  }

 private:
  static constexpr int64_t kPanel = Target::kTileVectors * kLanes;
  static constexpr int64_t kCopyRows = 8;  // Rows packed together, so that reads stay sequential.
  static constexpr T kZeros[kBlockDepth] = {};
  static_assert(kBlockColumns % kPanel == 0 && kLanes <= kMaxLanes);

  /// The left-hand side of `multiply`: a range of the input's columns, for one tile's rows.
  struct Block {
    static constexpr int kMaxPieces = 9;
    struct Piece {
      Segment segment;
      const T* rows[kTileRows];
    };
    Piece pieces[kMaxPieces];
    int count = 0;
    int64_t begin = 0;
    int64_t end = 0;
    int64_t widest = 0;

    /// Moves on to at most `depth` further columns.
    void advance(const Segments& input, int64_t depth) {
      begin = end;
      count = widest = 0;
      for (int64_t s = 0, start = 0; s < input.count && count < kMaxPieces; ++s) {
        const auto& [matrix, shift] = input.first[s];
        const int64_t stop = min(start + matrix.columns, begin + depth);
        if (stop > end) {
          const Matrix part{row(matrix, 0) + (end - start), matrix.rows, stop - end, matrix.stride};
          pieces[count++].segment = {part, shift};
          widest = max(widest, part.columns);
          end = stop;
        }
        start += matrix.columns;
      }
    }

    void point_at(int64_t top, int64_t rows, int64_t length) {
      int64_t time = top % length;
      for (int64_t i = 0, index = top; i < kTileRows; ++i) {
        for (int p = 0; p < count; ++p) {
          pieces[p].rows[i] = shifted(pieces[p].segment, index, time, length);
        }
        if (i + 1 < rows) {
          ++index;
          time = time + 1 == length ? 0 : time + 1;
        }
      }
    }

    /// Starts to fetch some columns of the next tile's rows, so that the tiles of a row share the
    /// wait.
    [[gnu::always_inline]] void prefetch_next(int64_t first, int64_t columns) const {
      for (int p = 0; p < count; ++p) {
        const Matrix& matrix = pieces[p].segment.matrix;
        for (int64_t k = first; k < min(first + columns, matrix.columns); k += kLine) {
          for (const T* row : pieces[p].rows) S::prefetch(row, kTileRows * matrix.stride + k);
        }
      }
    }

    template <class Sums>
    [[gnu::always_inline]] void add_to(Sums& tile, const T* right) const {
      for (int p = 0; p < count; ++p) {
        const Piece& piece = pieces[p];
        const int64_t depth = piece.segment.matrix.columns;
        tile.add_products([&](int i, int64_t k) { return piece.rows[i][k]; }, right, depth);
        right += depth * Sums::kColumns;
      }
    }
  };

  /// The left-hand side of `correlate`: `depth` rows of `kTileRows` of the gradient's columns.
  struct Strip {
    const T* data;
    int64_t depth;

    template <class Sums>
    [[gnu::always_inline]] void add_to(Sums& tile, const T* right) const {
      tile.add_products([&](int i, int64_t k) { return data[k * kTileRows + i]; }, right, depth);
    }
  };

  template <int kVectors = Target::kTileVectors, class Left>
  [[gnu::noinline, gnu::flatten]] static void run_tile(const Left& left, const T* right,
                                                       const Epilogue& epilogue,
                                                       const Matrix& output, int64_t top,
                                                       int64_t rows, int64_t column,
                                                       int64_t columns) {
    if constexpr (kVectors > 1) {
      if (columns <= (kVectors - 1) * kLanes) {
        return run_tile<kVectors - 1>(left, right, epilogue, output, top, rows, column, columns);
      }
    }
    Tile<Target, T, kVectors> tile(output, top, rows, column, columns);
    tile.prefetch(epilogue);
    left.add_to(tile, right);
    tile.finish(epilogue);
  }

  /// The size of the fewest equal parts of `total`, each a multiple of `unit` and within `limit`.
  static int64_t even_share(int64_t total, int64_t limit, int64_t unit) {
    const int64_t parts = max(1, (total + limit - 1) / limit);
    return round_up((total + parts - 1) / parts, unit);
  }

  /// The part of `whole` that is due after one block of a sum.
  static Epilogue partial(const Epilogue& whole, const Matrix& output, bool first, bool last) {
    Epilogue step = last ? whole : Epilogue{};
    step.bias = first ? whole.bias : nullptr;
    step.addend = first ? whole.addend : output;
    return step;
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

  static void copy_run(const T* from, int64_t count, T* to) {
    if (count == kPanel) {
      for (int64_t j = 0; j < kPanel; j += kLanes) S::store(to + j, S::load(from + j));
      return;
    }
    for (int64_t j = 0; j < count; j += kLanes) {
      S::store(to + j, S::load(from + j, count - j), count - j);
    }
  }

  /// to[k][j] = from[j][k], for j below `count` and k below `depth`, in squares of four.
  static void transpose_panel(const T* from, int64_t stride, int64_t count, int64_t depth, T* to,
                              int64_t width) {
    using Quad = Simd<Target, T, 4 * sizeof(T)>;
    for (int64_t k = 0; k < depth; k += 4) {
      int64_t j = 0;
      for (; k + 4 <= depth && j + 4 <= count; j += 4) {
        const T* source = from + j * stride + k;
        const auto a = Quad::load(source);
        const auto b = Quad::load(source + stride);
        const auto c = Quad::load(source + 2 * stride);
        const auto d = Quad::load(source + 3 * stride);
        for (int i = 0; i < 4; ++i) {
          Quad::store(to + (k + i) * width + j, typename Quad::Vector{a[i], b[i], c[i], d[i]});
        }
      }
      for (; j < count; ++j) {
        for (int64_t i = k; i < min(k + 4, depth); ++i) to[i * width + j] = from[j * stride + i];
      }
    }
  }

  /// Packs `count` rows of `matrix` from `begin` as one `Strip` after another.
  static void pack_strips(const Matrix& matrix, int64_t begin, int64_t count, T* strips) {
    const int64_t stride = matrix.stride;
    const int64_t columns = matrix.columns;
    for (int64_t top = 0; top < count; top += kCopyRows) {
      const int64_t rows = min(kCopyRows, count - top);
      const T* first = row(matrix, begin + top);
      for (int64_t column = 0; column < columns; column += kTileRows) {
        const T* from = first + column;
        T* to = strips + column * count + top * kTileRows;
        const int64_t last = columns - column - 1;
        if (last >= kTileRows - 1 && rows == kCopyRows) {
          for (int64_t k = 0; k < kCopyRows; ++k) {
            S::prefetch(from, (k + 2 * kCopyRows) * stride);
            std::memcpy(to + k * kTileRows, from + k * stride, kTileRows * sizeof(T));
          }
          continue;
        }
        for (int64_t k = 0; k < rows; ++k, from += stride, to += kTileRows) {
          for (int64_t i = 0; i < kTileRows; ++i) to[i] = from[min(i, last)];
        }
      }
    }
  }

  /// Adds `count` rows of `matrix` from `begin` to `sums`.
  static void add_rows(const Matrix& matrix, int64_t begin, int64_t count, T* sums) {
    for (int64_t top = 0; top < count; top += 4 * kCopyRows) {
      const int64_t bottom = min(top + 4 * kCopyRows, count);
      for (int64_t j = 0; j < matrix.columns; j += kLanes) {
        const int64_t lanes = matrix.columns - j;
        typename S::Vector sum{};
        for (int64_t k = top; k < bottom; ++k) sum += S::load(row(matrix, begin + k) + j, lanes);
        S::store(sums + j, sum + S::load(sums + j, lanes), lanes);
      }
    }
  }
};

}  // namespace lockstep::kernels
