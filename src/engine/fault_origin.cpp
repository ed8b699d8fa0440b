#include "engine/fault_origin.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>

#include "core/error.h"

namespace lockstep {
namespace {

class TypedCpuAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    try {
      return inner->allocate(bytes);
    } catch (const c10::Error&) {
      ++failures;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "the CPU is out of memory: it could not allocate ",
                       bytes, " bytes");
    }
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::Allocator* inner = nullptr;
  std::atomic<int64_t> failures = 0;
};

// LibTorch has one CPU allocator for the whole process, so this wrapper is process-wide too.
TypedCpuAllocator& typed_cpu_allocator() {
  static auto* const allocator = new TypedCpuAllocator;  // Tensors may outlive any destructor.
  return *allocator;
}

template <class... Types>
bool has_error_type(const c10::Error& error) {
  return (... || (dynamic_cast<const Types*>(&error) != nullptr));
}

bool ran_out_of_memory(c10::Device device) {
  auto* const allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  return allocator != nullptr &&
         allocator->getDeviceStats(std::max<c10::DeviceIndex>(device.index(), 0)).num_ooms > 0;
}

// A product and a convolution go through the device's libraries, and the read shows any error that
// an earlier kernel left behind.
bool device_works(c10::Device device) {
  try {
    const at::Tensor x = at::ones({8, 8}, at::device(device));
    const at::Tensor maps = x.mm(x).view({1, 1, 8, 8});
    return at::conv2d(maps, maps).item<float>() == 4096;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void throw_fault(FaultOrigin origin, const std::string& message) {
  TORCH_CHECK_WITH(OutOfMemoryError, origin != FaultOrigin::kMemory, message);
  if (origin == FaultOrigin::kMachine) throw Error(message);
  throw InputError(message);
}

void type_cpu_memory_errors() {
  TypedCpuAllocator& typed = typed_cpu_allocator();
  if (c10::GetCPUAllocator() == &typed) return;
  typed.inner = c10::GetCPUAllocator();
  c10::SetCPUAllocator(&typed);
}

FaultWatch::FaultWatch(c10::Device device)
    : device_(device), failed_allocations_(typed_cpu_allocator().failures) {}

FaultOrigin FaultWatch::origin_of(const c10::Error& error, bool worked_before) const {
  if (has_error_type<c10::OutOfMemoryError>(error) ||
      typed_cpu_allocator().failures != failed_allocations_) {
    return FaultOrigin::kMemory;
  }
  if (has_error_type<c10::AcceleratorError, c10::DistError>(error)) return FaultOrigin::kMachine;
  if (device_.is_cpu() ||
      has_error_type<c10::IndexError, c10::ValueError, c10::TypeError, c10::NotImplementedError>(
          error)) {
    return FaultOrigin::kInput;
  }
  if (ran_out_of_memory(device_)) return FaultOrigin::kMemory;
  return worked_before || !device_works(device_) ? FaultOrigin::kMachine : FaultOrigin::kInput;
}

void watch_backward_pass(const std::string& where, c10::Device device, bool worked_before,
                         const std::function<void()>& pass) {
  const FaultWatch watch(device);
  try {
    pass();
  } catch (const c10::Error& error) {
    throw_fault(watch.origin_of(error, worked_before),
                fmt::format("{}: in the backward pass: {}", where, error.what_without_backtrace()));
  }
}

}  // namespace lockstep
