#include "tools/allocation_meter.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace lockstep {
namespace {

struct MeteredAllocator final : c10::Allocator {
  // A deleter has no context but its pointer, and tensors may outlive any destructor.
  static MeteredAllocator& instance() {
    static auto* const allocator = new MeteredAllocator;
    return *allocator;
  }

  static void free_block(void* data) {
    MeteredAllocator& self = instance();
    {
      const std::scoped_lock lock(self.mutex);
      if (const auto block = self.sizes.extract(data)) self.held -= block.mapped();
    }
    self.inner->raw_deallocate(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = inner->raw_allocate(bytes);
    const std::scoped_lock lock(mutex);
    sizes[data] = static_cast<int64_t>(bytes);
    peak = std::max(peak, held += static_cast<int64_t>(bytes));
    return {data, data, &free_block, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::Allocator* inner = nullptr;
  std::mutex mutex;
  std::unordered_map<void*, int64_t> sizes;
  int64_t held = 0;
  int64_t peak = 0;
};

}  // namespace

AllocationMeter::AllocationMeter() {
  MeteredAllocator& metered = MeteredAllocator::instance();
  const std::scoped_lock lock(metered.mutex);
  metered.inner = c10::GetCPUAllocator();
  metered.sizes.clear();
  metered.held = metered.peak = 0;
  c10::SetCPUAllocator(&metered);
}

AllocationMeter::~AllocationMeter() {
  c10::SetCPUAllocator(MeteredAllocator::instance().inner);
}

int64_t AllocationMeter::take_peak() const {
  MeteredAllocator& metered = MeteredAllocator::instance();
  const std::scoped_lock lock(metered.mutex);
  return std::exchange(metered.peak, metered.held);
}

}  // namespace lockstep
