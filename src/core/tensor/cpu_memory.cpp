#include "core/tensor/cpu_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/macros/Macros.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/tensor/arena.h"

namespace lockstep {
namespace {

static_assert(Arena::kAlignment % c10::gAlignment == 0);

constexpr int kLargestHeapBlock = 32 << 20;  // The most that glibc allows as its threshold.
constexpr size_t kLeastArenaBlock = 64 << 10;

size_t arena_capacity() {
  if constexpr (C10_ASAN_ENABLED != 0) return 0;  // The sanitizer watches only malloc's blocks.
  // Under `ulimit -v`, most addresses are left to the rest of the process.
  rlimit addresses{RLIM_INFINITY, RLIM_INFINITY};
  ::getrlimit(RLIMIT_AS, &addresses);
  return std::min<size_t>(::sysconf(_SC_PHYS_PAGES) * ::getpagesize(), addresses.rlim_cur / 4);
}

/// Puts large tensors into an arena, and leaves the rest to LibTorch. In malloc's heap, the small
/// objects that come to lie around an aligned block keep the next one of its size out of its hole,
/// and the peak then grows with the number of micro-batches.
class ArenaAllocator final : public c10::Allocator {
 public:
  // LibTorch's allocator is process-wide, and is never freed since tensors outlive any destructor.
  static ArenaAllocator& instance() {
    static auto* const allocator = new ArenaAllocator;
    return *allocator;
  }

  /// With 0, every call goes to LibTorch's own allocator.
  void serve_up_to(size_t bytes) {
    largest_ = bytes;
    arena_.keep_pages(bytes > 0);
    c10::SetCPUAllocator(this);
  }

  c10::DataPtr allocate(size_t bytes) override {
    const size_t largest = largest_;
    if (bytes < kLeastArenaBlock || largest == 0) return plain_->allocate(bytes);
    if (void* const data = bytes <= largest ? arena_.allocate(bytes) : nullptr) {
      c10::profiledCPUMemoryReporter().New(data, bytes);
      return {data, data, &free_block, c10::kCPU};
    }
    c10::DataPtr block = plain_->allocate(bytes);
    advise_huge_pages(block.get(), bytes);
    return block;
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  ArenaAllocator() {
    const auto unlock = [] { instance().arena_.unlock(); };
    ::pthread_atfork([] { instance().arena_.lock(); }, unlock, unlock);
  }

  static void free_block(void* data) {
    ArenaAllocator& self = instance();
    if (!self.arena_.owns(data)) {
      self.plain_->raw_deallocate(data);
      return;
    }
    c10::profiledCPUMemoryReporter().Delete(data);
    self.arena_.free(data);
  }

  c10::Allocator* plain_ = c10::GetDefaultCPUAllocator();
  Arena arena_{arena_capacity()};
  std::atomic<size_t> largest_ = 0;
};

// oneDNN frees a buffer through the allocator of the moment, so ours stays once it has served.
std::atomic<bool> has_served = false;

}  // namespace

void keep_cpu_pages(bool of_any_size) {
#ifdef __GLIBC__
  // Small tensors and the buffers of decoders are in the heap.
  ::mallopt(M_MMAP_THRESHOLD, kLargestHeapBlock);
  ::mallopt(M_TRIM_THRESHOLD, INT32_MAX);
#endif
  has_served = true;
  ArenaAllocator::instance().serve_up_to(of_any_size ? SIZE_MAX : kLargestHeapBlock);
}

void release_cpu_pages() {
  if (!has_served) {
    c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
    return;
  }
#ifdef __GLIBC__
  ::mallopt(M_TRIM_THRESHOLD, 2 * kLargestHeapBlock);
  ::malloc_trim(0);
#endif
  ArenaAllocator::instance().serve_up_to(0);
}

}  // namespace lockstep
