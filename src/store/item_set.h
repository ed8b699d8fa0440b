#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

/// Some of a store's items, in order. It takes about a bit for each item of the store, and nothing
/// if it has them all.
class ItemSet {
 public:
  ItemSet() = default;
  static ItemSet all(int64_t total);
  /// `items` lie below `total`, in any order.
  static ItemSet of(int64_t total, std::span<const int64_t> items);
  ItemSet without(const ItemSet& other) const;

  int64_t size() const { return size_; }
  /// The number of the store's items.
  int64_t total() const { return total_; }
  bool contains(int64_t item) const {
    return words_.empty() ? size_ > 0 : ((words_[item / kBits] >> (item % kBits)) & 1U) != 0;
  }
  /// Returns the item that has `place` others before it.
  int64_t operator[](int64_t place) const;
  /// Counts the items below `item`, which may be `total()`.
  int64_t count_below(int64_t item) const;

  /// Calls `visit` with each item, in order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int64_t item = 0; words_.empty() && item < size_; ++item) visit(item);
    for (int64_t i = 0; i < std::ssize(words_); ++i) {
      for (uint64_t word = words_[i]; word != 0; word &= word - 1)
        visit((i * kBits) + std::countr_zero(word));
    }
  }

 private:
  static constexpr int64_t kBits = 64;
  static constexpr int64_t kWordsInRun = 16;

  void count();

  int64_t total_ = 0;
  int64_t size_ = 0;
  std::vector<uint64_t> words_;  ///< It is empty for all of the items, and for none.
  std::vector<int64_t> before_;  ///< For each run of words, the items in those before it.
};

}  // namespace lockstep
