#include "standin/memory.h"

#include <c10/core/impl/alloc_cpu.h>
#include <fmt/format.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <map>
#include <mutex>

#include "standin/standin.h"
#include "standin/timeline.h"

namespace lockstep::standin {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 60U;

struct Allocation {
  size_t bytes;
  AccessLog accesses;
};

struct Heap {
  std::mutex mutex;
  std::map<const std::byte*, Allocation> on_device;
  std::map<const std::byte*, size_t> pinned;
  c10::CachingDeviceAllocator::DeviceStats stats;
};

Heap& heap() {
  static auto* const only = new Heap;
  return *only;
}

// The entry of the last allocation that starts at or before `address`.
auto entry_at(auto& allocations, const std::byte* address) {
  const auto after = allocations.upper_bound(address);
  return after == allocations.begin() ? allocations.end() : std::prev(after);
}

// Even an empty allocation gets an address of its own.
std::byte* allocate_on_host(size_t bytes) {
  return static_cast<std::byte*>(std::memset(c10::alloc_cpu(bytes + 1), 0xff, bytes));
}

class DeviceAllocator : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(kDeviceType, thread_state().device);
    note_use_of(device.index());
    const std::scoped_lock lock(heap().mutex);
    auto& used = heap().stats.allocated_bytes[0];
    const bool fits = std::cmp_less_equal(used.current + bytes, memory_bytes());
    if (!fits) ++heap().stats.num_ooms;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "The stand-in cannot hold ", bytes, " bytes more.");
    used.increase(bytes);
    std::byte* memory = allocate_on_host(bytes);
    heap().on_device.emplace(memory, Allocation{bytes, {bytes, thread_state().stream}});
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* pointer = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) | kDeviceBit);
    return {pointer, memory, release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(host_address(to), host_address(from), bytes);
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    const std::scoped_lock lock(heap().mutex);
    heap().on_device.at(host_address(pointer.get())).accesses.record_stream(stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    const std::scoped_lock lock(heap().mutex);
    return heap().stats;
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}

 private:
  static void release(void* memory) {
    const std::scoped_lock lock(heap().mutex);
    const auto entry = heap().on_device.extract(static_cast<std::byte*>(memory));
    entry.mapped().accesses.check_before_freeing();
    heap().stats.allocated_bytes[0].decrease(entry.mapped().bytes);
    c10::free_cpu(memory);
  }
};

class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    std::byte* memory = allocate_on_host(bytes);
    const std::scoped_lock lock(heap().mutex);
    heap().pinned.emplace(memory, bytes);
    return {memory, memory, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* memory) {
    const std::scoped_lock lock(heap().mutex);
    heap().pinned.erase(static_cast<std::byte*>(memory));
    c10::free_cpu(memory);
  }
};

// Only an address that is not canonical gives SI_KERNEL. Any other crash takes its usual course.
void on_bad_address(int signal, siginfo_t* cause, void* /*context*/) {
  if (cause->si_code == SI_KERNEL) {
    report_fault("host access to device memory", "the host read or wrote through a device pointer");
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

ThreadState& thread_state() {
  thread_local ThreadState state;
  return state;
}

void note_use_of(c10::DeviceIndex device) {
  static const int first = +device;
  if (device == first) return;
  report_fault("mixed devices", fmt::format("a process on GPU {} uses GPU {}", first, +device));
}

c10::DeviceAllocator& device_allocator() {
  static auto* const only = new DeviceAllocator;
  return *only;
}

c10::Allocator& pinned_allocator() {
  static auto* const only = new PinnedAllocator;
  return *only;
}

bool is_pinned(const void* pointer) {
  const auto* address = static_cast<const std::byte*>(pointer);
  const std::scoped_lock lock(heap().mutex);
  const auto entry = entry_at(heap().pinned, address);
  return entry != heap().pinned.end() && address <= entry->first + entry->second;
}

std::byte* host_address(const void* device_pointer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(device_pointer) & ~kDeviceBit);
}

void note_access(const void* device_pointer, size_t bytes, bool writes, int stream,
                 std::string_view what) {
  if (bytes == 0) return;
  const std::byte* address = host_address(device_pointer);
  const std::scoped_lock lock(heap().mutex);
  const auto entry = entry_at(heap().on_device, address);
  if (address == device_pointer || entry == heap().on_device.end() ||
      address + bytes > entry->first + entry->second.bytes) {
    report_fault("bad device pointer",
                 fmt::format("{} reaches {} bytes that are not in one allocation", what, bytes));
  }
  const size_t begin = address - entry->first;
  entry->second.accesses.add(begin, begin + bytes, writes, stream, what);
}

void catch_host_access() {
  struct sigaction action{};
  action.sa_sigaction = on_bad_address;
  action.sa_flags = SA_SIGINFO;
  for (const int signal : {SIGSEGV, SIGBUS}) ::sigaction(signal, &action, nullptr);
}

}  // namespace lockstep::standin
