#pragma once

#include "kernels/cpu/prefetch_queue.h"
#include "kernels/cpu/simd.h"

namespace lockstep::kernels {

/// Applies `epilogue` to `sum`, and stores at most `count` lanes at (`row`, `column`) of `output`.
template <class S, class T>
[[gnu::always_inline]] inline void finish_vector(typename S::Vector sum, const Epilogue& epilogue,
                                                 const Matrix& output, int64_t row, int64_t column,
                                                 int64_t count) {
  const typename S::Vector zero{};
  if (const auto* bias = static_cast<const T*>(epilogue.bias)) sum += S::load(bias + column, count);
  if (epilogue.addend.data != nullptr) sum += S::load(S::row(epilogue.addend, row) + column, count);
  sum *= T(epilogue.scale);
  if (epilogue.relu) sum = sum < 0 ? zero : sum;
  if (epilogue.mask.data != nullptr) {
    sum = S::load(S::row(epilogue.mask, row) + column, count) <= 0 ? zero : sum;
  }
  S::store(S::row(output, row) + column, sum, count);
}

/// `kTileRows` rows by `kVectors` vectors of a product, held in registers. A tile with fewer rows
/// repeats its last one, so that no loop needs to count them.
template <class Target, class T, int kVectors>
class Tile : Simd<Target, T> {
  using S = Simd<Target, T>;
  using S::kLanes;
  using typename S::Vector;
  using Queue = PrefetchQueue<Target, T>;

 public:
  static constexpr int64_t kColumns = kVectors * kLanes;

  /// The tile covers `rows` rows and `columns` columns of `output`, from (`row`, `column`).
  [[gnu::always_inline]] Tile(const Matrix& output, int64_t row, int64_t rows, int64_t column,
                              int64_t columns)
      : output_(output), row_(row), last_(rows - 1), column_(column), columns_(columns) {
    each([&](int i, int j) { sums_[i][j] = Vector{}; });
  }

  /// Adds to `queue` what `finish` will touch, and has `add_products` work through it.
  [[gnu::always_inline]] void prefetch(const Epilogue& epilogue, Queue& queue) {
    const auto fetch = [&](const Matrix& matrix) __attribute__((always_inline)) {
      const T* first = S::row(matrix, row_) + column_;
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; j += S::kLine) queue.add(first, i * matrix.stride + j);
      }
    };
    fetch(output_);
    if (epilogue.addend.data != nullptr && epilogue.addend.data != output_.data) {
      fetch(epilogue.addend);
    }
    if (epilogue.mask.data != nullptr) fetch(epilogue.mask);
    next_line_ = queue.begin();
    lines_end_ = queue.end();
  }

  /// Adds left(i, k) * right[k][j] for k below `depth`. `right` has rows of `kColumns`.
  template <class Left>
  [[gnu::always_inline]] void add_products(const Left& left, const T* right, int64_t depth) {
    const auto step = [&](int64_t k) __attribute__((always_inline)) {
      Vector factors[kVectors];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) factors[j] = S::load(right + j * kLanes);
      each([&](int i, int j) { sums_[i][j] += left(i, k) * factors[j]; });
      right += kColumns;
    };
    // Asking for one line at several steps costs less than a branch, and GCC spills sums from a
    // loop that is unrolled by hand.
    const int64_t lines = S::min(depth / Queue::kStepsPerLine, lines_end_ - next_line_);
    int64_t k = 0;
#pragma GCC unroll 2
    for (; k < lines * Queue::kStepsPerLine; ++k) {
      S::prefetch(next_line_[k / Queue::kStepsPerLine]);
      step(k);
    }
    next_line_ += lines;
#pragma GCC unroll 4
    for (; k < depth; ++k) step(k);
  }

  [[gnu::always_inline]] void finish(const Epilogue& epilogue) {
    if (columns_ < kColumns) [[unlikely]] {
      T sums[kTileRows][kColumns];
      each([&](int i, int j) { S::store(&sums[i][j * kLanes], sums_[i][j]); });
      return finish_edge(sums, epilogue, output_, row_, last_, column_, columns_);
    }
    if (const auto* bias = static_cast<const T*>(epilogue.bias)) {
      each([&](int i, int j) { sums_[i][j] += S::load(bias + column_ + j * kLanes); });
    }
    if (epilogue.addend.data != nullptr) {
      each([&](int i, int j) { sums_[i][j] += S::load(at(epilogue.addend, i, j)); });
    }
    if (epilogue.scale != 1) each([&](int i, int j) { sums_[i][j] *= T(epilogue.scale); });
    if (epilogue.relu) {
      each([&](int i, int j) { sums_[i][j] = sums_[i][j] < 0 ? Vector{} : sums_[i][j]; });
    }
    if (epilogue.mask.data != nullptr) {
      each([&](int i, int j) {
        sums_[i][j] = S::load(at(epilogue.mask, i, j)) <= 0 ? Vector{} : sums_[i][j];
      });
    }
    const Matrix output = output_;  // A copy, which the stores cannot alias.
    each([&](int i, int j) { S::store(at(output, i, j), sums_[i][j]); });
  }

 private:
  template <class Action>
  [[gnu::always_inline]] static void each(const Action& action) {
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) action(i, j);
    }
  }

  [[gnu::always_inline]] T* at(const Matrix& matrix, int i, int j) const {
    return S::row(matrix, row_ + S::min(i, last_)) + column_ + j * kLanes;
  }

  [[gnu::noinline]] static void finish_edge(const T (&sums)[kTileRows][kColumns],
                                            const Epilogue& epilogue, const Matrix& output,
                                            int64_t row, int64_t last, int64_t column,
                                            int64_t columns) {
    for (int64_t i = 0; i <= last; ++i) {
      for (int64_t j = 0; j < columns; j += kLanes) {
        finish_vector<S, T>(S::load(&sums[i][j]), epilogue, output, row + i, column + j,
                            columns - j);
      }
    }
  }

  Vector sums_[kTileRows][kVectors];
  const uintptr_t* next_line_ = nullptr;
  const uintptr_t* lines_end_ = nullptr;
  const Matrix& output_;
  int64_t row_;
  int64_t last_;
  int64_t column_;
  int64_t columns_;
};

}  // namespace lockstep::kernels
