#pragma once

// Matrix products, blocked after Goto and van de Geijn ("Anatomy of High-Performance Matrix
// Multiplication", 2008). The right-hand side is packed into panels one tile wide, of which a block
// stays in the L2 cache while the left-hand rows pass by. Those are read where they lie, through a
// pointer each, so a convolution's taps and padding cost no copy (Dukhan, "The Indirect Convolution
// Algorithm", 2019).

#include "kernels/cpu/pack_loops.h"
#include "kernels/cpu/tile.h"

namespace lockstep::kernels {

template <class Target, class T>
class ProductLoops : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes, S::kLine, S::max, S::min, S::round_up, S::row;
  using Packing = PackLoops<Target, T>;
  using Queue = PrefetchQueue<Target, T>;

 public:
  static void multiply(const Segments& input, const Packed& weights, const Epilogue& epilogue,
                       const Matrix& output, int64_t begin, int64_t end) {
    for_each_block(input, weights.depth, weights.columns, epilogue, output,
                   [&](Block& block, const Epilogue& step) {
                     multiply_block(block, {weights, block.begin, block.left}, step, output, begin,
                                    end);
                   });
  }

  static void multiply_unpacked(const Segments& input, const Unpacked& weights,
                                const Epilogue& epilogue, const Matrix& output, int64_t begin,
                                int64_t end) {
    for_each_block(input, weights.depth, weights.columns, epilogue, output,
                   [&](Block& block, const Epilogue& step) {
                     const Packed packed{weights.scratch, block.end - block.begin,
                                         block.right - block.left};
                     Packing::pack_block(weights, block.begin, block.left, packed);
                     multiply_block(block, {packed, 0, 0}, step, output, begin, end);
                   });
  }

  static void correlate(const Matrix& gradient, const Segments& input, const Matrix& output,
                        void* sums, bool add, void* scratch) {
    const int64_t depth = even_share(gradient.rows, Target::kBlockDepth, 1);
    const int64_t width = even_share(output.columns, Target::kBlockColumns, kPanel);
    T* strips = static_cast<T*>(scratch) + kBlockDepth * kBlockColumns;
    if (sums != nullptr && !add) std::memset(sums, 0, gradient.columns * sizeof(T));
    for (int64_t begin = 0; begin < gradient.rows; begin += depth) {
      const int64_t count = min(depth, gradient.rows - begin);
      for (int64_t left = 0; left < output.columns; left += width) {
        const Packed block{scratch, count, min(width, output.columns - left)};
        Packing::pack_rows(input, begin, count, left, 0, block);
        // The gradient is packed a narrow band at a time, which never leaves the cache.
        for (int64_t top = 0; top < output.rows; top += kBandColumns) {
          const Matrix band{row(gradient, begin) + top, count, min(kBandColumns, output.rows - top),
                            gradient.stride};
          Packing::pack_strips(band, strips);
          if (sums != nullptr && left == 0) add_rows(band, static_cast<T*>(sums) + top);
          const Matrix part{row(output, top) + left, band.columns, block.columns, output.stride};
          correlate_band(band, strips, block, part, begin == 0 && !add,
                         top + kBandColumns < output.rows);
        }
      }
    }
  }

 private:
  static constexpr int64_t kPanel = Packing::kPanel;
  static_assert(Target::kBlockDepth <= kBlockDepth && Target::kBlockColumns <= kBlockColumns &&
                Target::kBlockColumns % kPanel == 0 && kLanes <= kMaxLanes);

  /// A range of the input's columns, for one tile's rows, and a range of the output's.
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
    int64_t reach = 0;  ///< The largest shift.
    int64_t length = 1;
    int64_t left = 0;
    int64_t right = 0;

    /// Moves on to at most `depth` further columns.
    void advance(const Segments& input, int64_t depth) {
      begin = end;
      count = widest = reach = 0;
      for (int64_t s = 0, start = 0; s < input.count && count < kMaxPieces; ++s) {
        const auto& [matrix, shift] = input.first[s];
        const int64_t stop = min(start + matrix.columns, begin + depth);
        if (stop > end) {
          const Matrix part{row(matrix, 0) + (end - start), matrix.rows, stop - end, matrix.stride};
          pieces[count++].segment = {part, shift};
          widest = max(widest, part.columns);
          reach = max(reach, max(shift, -shift));
          end = stop;
        }
        start += matrix.columns;
      }
    }

    /// Row `top` is at `time` in its sequence.
    void point_at(int64_t top, int64_t rows, int64_t time) {
      // Most tiles are far from a sequence's ends, where narrow layers cannot afford the tests.
      if (rows == kTileRows &&
          (reach == 0 || (time >= reach && time + kTileRows + reach <= length))) {
        for (int p = 0; p < count; ++p) {
          const auto& [matrix, shift] = pieces[p].segment;
          for (int64_t i = 0; i < kTileRows; ++i) pieces[p].rows[i] = row(matrix, top + shift + i);
        }
        return;
      }
      for (int64_t i = 0, index = top; i < kTileRows; ++i) {
        for (int p = 0; p < count; ++p) {
          pieces[p].rows[i] = Packing::shifted(pieces[p].segment, index, time, length);
        }
        if (i + 1 < rows) {
          ++index;
          time = time + 1 == length ? 0 : time + 1;
        }
      }
    }

    /// Asks for some columns of the next tile's rows, which spreads the wait over a row's tiles.
    [[gnu::always_inline]] void prefetch_next(int64_t first, int64_t columns, Queue& queue) const {
      for (int p = 0; p < count; ++p) {
        const Matrix& matrix = pieces[p].segment.matrix;
        for (int64_t k = first; k < min(first + columns, matrix.columns); k += kLine) {
          for (const T* row : pieces[p].rows) queue.add(row, kTileRows * matrix.stride + k);
        }
      }
    }

    template <class Sums>
    [[gnu::always_inline]] void add_to(Sums& tile, const T* panel) const {
      for (int p = 0; p < count; ++p) {
        const Piece& piece = pieces[p];
        const int64_t depth = piece.segment.matrix.columns;
        tile.add_products([&](int i, int64_t k) { return piece.rows[i][k]; }, panel, depth);
        panel += depth * Sums::kColumns;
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

  /// Where a block of weights starts.
  struct Corner {
    Packed packed;
    int64_t row;
    int64_t column;
  };

  template <class Work>
  [[gnu::always_inline]] static void for_each_block(const Segments& input, int64_t depth,
                                                    int64_t columns, const Epilogue& epilogue,
                                                    const Matrix& output, const Work& work) {
    const int64_t step = even_share(depth, Target::kBlockDepth, kLine);
    const int64_t width = even_share(columns, Target::kBlockColumns, kPanel);
    for (int64_t left = 0; left < columns; left += width) {
      Block block;
      block.length = input.length;
      block.left = left;
      block.right = min(left + width, columns);
      while (block.end < depth) {
        block.advance(input, step);
        work(block, partial(epilogue, output, block.begin == 0, block.end == depth));
      }
    }
  }

  static void multiply_block(Block& block, const Corner& weights, const Epilogue& epilogue,
                             const Matrix& output, int64_t begin, int64_t end) {
    const int64_t width = block.right - block.left;
    const int64_t share = round_up(block.widest * kPanel / width, kLine);
    for (int64_t top = begin, time = begin; top < end; top += kTileRows, time += kTileRows) {
      const int64_t rows = min(kTileRows, end - top);
      if (time >= block.length) time %= block.length;
      block.point_at(top, rows, time);
      for (int64_t j = 0; j < width; j += kPanel) {
        Queue queue(block.end - block.begin);
        block.prefetch_next(j / kPanel * share, share, queue);
        run_tile(block, Packing::panel(weights.packed, weights.column + j, weights.row), epilogue,
                 output, top, rows, block.left + j, min(kPanel, width - j), queue);
      }
    }
  }

  /// `strips` holds `band`. With `more`, each tile asks for some rows of the band to its right.
  static void correlate_band(const Matrix& band, const T* strips, const Packed& block,
                             const Matrix& output, bool overwrite, bool more) {
    const Epilogue step = partial({}, output, overwrite, false);
    const int64_t tiles = kBandColumns / kTileRows * ((block.columns + kPanel - 1) / kPanel);
    const int64_t share = more ? (band.rows + tiles - 1) / tiles : 0;
    for (int64_t top = 0, ahead = 0; top < output.rows; top += kTileRows) {
      for (int64_t column = 0; column < block.columns; column += kPanel) {
        Queue queue(band.rows);
        for (const int64_t stop = min(ahead + share, band.rows); ahead < stop; ++ahead) {
          // Rows are prefetched by their last elements, since this band's last line is cached.
          for (int64_t j = kLine - 1; j < kBandColumns; j += kLine) {
            queue.add(row(band, ahead), kBandColumns + j);
          }
        }
        run_tile(Strip{strips + top * (band.rows + 1), band.rows}, Packing::panel(block, column, 0),
                 step, output, top, min(kTileRows, output.rows - top), column,
                 min(kPanel, block.columns - column), queue);
      }
    }
  }

  template <int kVectors = Target::kTileVectors, class Left>
  [[gnu::noinline, gnu::flatten]] static void run_tile(const Left& left, const T* right,
                                                       const Epilogue& epilogue,
                                                       const Matrix& output, int64_t top,
                                                       int64_t rows, int64_t column,
                                                       int64_t columns, Queue& queue) {
    if constexpr (kVectors > 1) {
      if (columns <= (kVectors - 1) * kLanes) {
        return run_tile<kVectors - 1>(left, right, epilogue, output, top, rows, column, columns,
                                      queue);
      }
    }
    Tile<Target, T, kVectors> tile(output, top, rows, column, columns);
    tile.prefetch(epilogue, queue);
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

  static void add_rows(const Matrix& matrix, T* sums) {
    for (int64_t top = 0; top < matrix.rows; top += 4 * Packing::kCopyRows) {
      const int64_t bottom = min(top + 4 * Packing::kCopyRows, matrix.rows);
      for (int64_t j = 0; j < matrix.columns; j += kLanes) {
        const int64_t lanes = matrix.columns - j;
        typename S::Vector sum{};
        for (int64_t k = top; k < bottom; ++k) sum += S::load(row(matrix, k) + j, lanes);
        S::store(sums + j, sum + S::load(sums + j, lanes), lanes);
      }
    }
  }
};

}  // namespace lockstep::kernels
