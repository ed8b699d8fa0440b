#include "core/tensor/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace lockstep {
namespace {

// The header holds a block's size. It also keeps blocks whose size is a power of two from sharing
// the same sets of the processor's caches.
constexpr size_t kHeader = Arena::kAlignment;
constexpr size_t kGrowth = 32 << 20;

size_t round_up(size_t value, size_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Advises the kernel about the pages that lie wholly within a range.
void advise(void* data, size_t bytes, int advice) {
  const auto page = static_cast<size_t>(::getpagesize());
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % page;
  if (bytes < skipped + page) return;
  ::madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / page * page, advice);
}

}  // namespace

void advise_huge_pages(void* data, size_t bytes) {
  advise(data, bytes, MADV_HUGEPAGE);
}

Arena::Arena(size_t capacity) {
  // Until it is writable, a mapping does not count against the system's limit on memory.
  void* const range = ::mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return;
  base_ = static_cast<char*>(range);
  capacity_ = capacity;
  advise_huge_pages(base_, capacity_);
  add_hole(0, capacity_);
}

Arena::~Arena() {
  if (base_ != nullptr) ::munmap(base_, capacity_);
}

void* Arena::allocate(size_t bytes) {
  if (bytes > capacity_) return nullptr;
  const size_t size = kHeader + round_up(std::max<size_t>(bytes, 1), kAlignment);
  const std::scoped_lock lock(mutex_);
  const auto fit = by_size_.lower_bound({size, 0});
  // As in malloc's heap, a library's vector load may reach a little past a block's end.
  if (fit == by_size_.end() || !make_writable(fit->second + size + kHeader)) return nullptr;
  const size_t offset = fit->second;
  const size_t rest = remove_hole(holes_.find(offset)) - size;
  if (rest > 0) add_hole(offset + size, rest);
  std::memcpy(base_ + offset, &size, sizeof size);
  return base_ + offset + kHeader;
}

bool Arena::owns(const void* data) const {
  return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(base_) < capacity_;
}

void Arena::free(void* data) {
  size_t offset = static_cast<char*>(data) - base_ - kHeader;
  size_t size = 0;
  std::memcpy(&size, base_ + offset, sizeof size);
  const std::scoped_lock lock(mutex_);
  if (const auto next = holes_.find(offset + size); next != holes_.end()) size += remove_hole(next);
  if (auto last = holes_.lower_bound(offset); last != holes_.begin()) {
    --last;
    if (last->first + last->second == offset) {
      offset = last->first;
      size += remove_hole(last);
    }
  }
  add_hole(offset, size);
  if (!keeps_pages_) give_back(offset, size);
}

void Arena::keep_pages(bool keep) {
  const std::scoped_lock lock(mutex_);
  keeps_pages_ = keep;
  if (keep) return;
  for (const auto& [offset, size] : holes_) give_back(offset, size);
}

bool Arena::make_writable(size_t end) {
  if (end <= writable_) return true;
  end = std::min(round_up(end, kGrowth), capacity_);
  if (::mprotect(base_ + writable_, end - writable_, PROT_READ | PROT_WRITE) != 0) return false;
  writable_ = end;
  return true;
}

void Arena::add_hole(size_t offset, size_t size) {
  holes_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

size_t Arena::remove_hole(Holes::iterator hole) {
  const auto [offset, size] = *hole;
  by_size_.erase({size, offset});
  holes_.erase(hole);
  return size;
}

void Arena::give_back(size_t offset, size_t size) const {
  advise(base_ + offset, size, MADV_DONTNEED);
}

}  // namespace lockstep
