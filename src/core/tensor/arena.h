#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace lockstep {

/// Asks for huge pages, which most hosts give only on request. Those without them ignore it.
void advise_huge_pages(void* data, size_t bytes);

/// A range of addresses for large blocks, on huge pages. A block goes into the smallest hole that
/// fits it, and holes merge, so the memory in use follows from the order of the calls alone. Any
/// thread may call it. The arena owns the range, and must outlive its blocks.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  /// Takes addresses, but no memory. If the system has too few, the arena is always full.
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Returns null if there is no room.
  void* allocate(size_t bytes);
  bool owns(const void* data) const;
  void free(void* data);
  /// Says whether holes keep their pages, as they do at first, or give them back to the system.
  void keep_pages(bool keep);

  /// Hold the lock across a fork, so that the child finds no call half done.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  using Holes = std::map<size_t, size_t>;

  bool make_writable(size_t end);
  void add_hole(size_t offset, size_t size);
  size_t remove_hole(Holes::iterator hole);
  void give_back(size_t offset, size_t size) const;

  char* base_ = nullptr;
  size_t capacity_ = 0;
  std::mutex mutex_;  // It guards all that follows.
  size_t writable_ = 0;
  bool keeps_pages_ = true;
  Holes holes_;                                  // Each hole's size, under its offset.
  std::set<std::pair<size_t, size_t>> by_size_;  // Each hole's size and offset.
};

}  // namespace lockstep
