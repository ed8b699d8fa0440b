#include "store/item_set.h"

#include <algorithm>

#include "core/error.h"

namespace lockstep {

ItemSet ItemSet::all(int64_t total) {
  ItemSet set;
  set.total_ = set.size_ = total;
  return set;
}

ItemSet ItemSet::of(int64_t total, std::span<const int64_t> items) {
  ItemSet set;
  set.total_ = total;
  if (items.empty()) return set;
  set.words_.resize((total + kBits - 1) / kBits);
  for (const int64_t item : items) set.words_.at(item / kBits) |= uint64_t{1} << (item % kBits);
  set.count();
  return set;
}

ItemSet ItemSet::without(const ItemSet& other) const {
  if (size_ == 0 || other.size_ == 0) return *this;
  if (other.words_.empty()) return of(total_, {});
  ItemSet set = *this;
  if (words_.empty()) {
    set.words_.resize(other.words_.size(), ~uint64_t{0});
    set.words_.back() >>= (kBits - (total_ % kBits)) % kBits;
  }
  for (size_t i = 0; i < set.words_.size(); ++i) set.words_[i] &= ~other.words_[i];
  set.count();
  return set;
}

void ItemSet::count() {
  size_ = 0;
  before_.clear();
  for (int64_t i = 0; i < std::ssize(words_); ++i) {
    if (i % kWordsInRun == 0) before_.push_back(size_);
    size_ += std::popcount(words_[i]);
  }
}

int64_t ItemSet::operator[](int64_t place) const {
  if (place < 0 || place >= size_) fail("a set of {} items has no place {}", size_, place);
  if (words_.empty()) return place;
  const int64_t run = std::ranges::upper_bound(before_, place) - before_.begin() - 1;
  place -= before_[run];
  int64_t i = run * kWordsInRun;
  for (; std::popcount(words_[i]) <= place; ++i) place -= std::popcount(words_[i]);
  uint64_t word = words_[i];
  for (; place > 0; --place) word &= word - 1;
  return (i * kBits) + std::countr_zero(word);
}

int64_t ItemSet::count_below(int64_t item) const {
  if (words_.empty() || item == total_) return std::min(item, size_);
  const int64_t last = item / kBits;
  int64_t below = before_[last / kWordsInRun];
  for (int64_t i = last - (last % kWordsInRun); i < last; ++i) below += std::popcount(words_[i]);
  return below + std::popcount(words_[last] & ((uint64_t{1} << (item % kBits)) - 1));
}

}  // namespace lockstep
