#include "core/tensor/cpu_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace lockstep {
namespace {

constexpr int kLargestHeapBlock = 32 << 20;  // The most that glibc allows as its threshold.
constexpr size_t kLeastLargeBlock = 64 << 10;

/// This is only advice: a kernel without transparent huge pages refuses it, and nothing is lost.
void advise_huge_pages(char* begin, const char* end) {
  begin += -reinterpret_cast<uintptr_t>(begin) % static_cast<uintptr_t>(::getpagesize());
  if (begin < end) ::madvise(begin, end - begin, MADV_HUGEPAGE);
}

/// LibTorch's own allocator, on huge pages. Most hosts give them only where they are asked for.
class HugePageAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = fill_aligned_hole(bytes);
    if (!block) block = plain_->allocate(bytes);
    auto* const data = static_cast<char*>(block.get());
    auto* const heap_end = static_cast<char*>(::sbrk(0));
    if (!plain_uses_malloc_ && data >= first_end_ && data < heap_end) plain_uses_malloc_ = true;
    if (heap_end != advised_end_) advise_huge_pages(advised_end_.exchange(heap_end), heap_end);
    if (bytes >= kLargestHeapBlock) advise_huge_pages(data, data + bytes);
    return block;
  }
  c10::DeleterFnPtr raw_deleter() const override { return plain_->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // An aligned request needs a hole that is larger than itself, so it passes over the one that the
  // last tensor of its size has left, and the heap grows. A plain request finds that hole.
  c10::DataPtr fill_aligned_hole(size_t bytes) const {
    if (bytes < kLeastLargeBlock || !plain_uses_malloc_) return {};
    std::unique_ptr<void, decltype(&std::free)> hole(std::malloc(bytes), &std::free);
    if (!hole || reinterpret_cast<uintptr_t>(hole.get()) % c10::gAlignment != 0) return {};
    void* const data = hole.release();
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, raw_deleter(), c10::kCPU};
  }

  c10::Allocator* plain_ = c10::GetDefaultCPUAllocator();
  char* first_end_ = static_cast<char*>(::sbrk(0));
  std::atomic<char*> advised_end_ = first_end_;
  std::atomic<bool> plain_uses_malloc_ = false;  // Some builds of LibTorch have mimalloc instead.
};

}  // namespace

void keep_cpu_pages([[maybe_unused]] bool of_any_size) {
#ifdef __GLIBC__
  ::mallopt(M_MMAP_THRESHOLD, kLargestHeapBlock);
  ::mallopt(M_TRIM_THRESHOLD, INT32_MAX);
  // The heap grows in steps of many huge pages, so that few are touched before they are advised.
  ::mallopt(M_TOP_PAD, kLargestHeapBlock);
  if (of_any_size) ::mallopt(M_MMAP_MAX, 0);
#endif
  // LibTorch's allocator is process-wide, and is never freed since tensors outlive any destructor.
  static auto* const allocator = new HugePageAllocator;
  c10::SetCPUAllocator(allocator);
}

void release_cpu_pages() {
#ifdef __GLIBC__
  constexpr int kUsualMostMaps = 65536;
  ::mallopt(M_MMAP_MAX, kUsualMostMaps);
  ::mallopt(M_TRIM_THRESHOLD, 2 * kLargestHeapBlock);
  ::malloc_trim(0);
#endif
  c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
}

}  // namespace lockstep
