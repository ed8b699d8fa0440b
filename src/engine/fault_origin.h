#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <cstdint>
#include <functional>
#include <string>

namespace lockstep {

/// What a LibTorch error comes from.
enum class FaultOrigin : uint8_t { kInput, kMemory, kMachine };

/// Throws `message` as the type that stands for `origin`.
[[noreturn]] void throw_fault(FaultOrigin origin, const std::string& message);

/// Makes a failed CPU allocation throw `c10::OutOfMemoryError`, as a GPU's does. Call it before
/// other threads allocate tensors.
void type_cpu_memory_errors();

/// Tells where an error comes from, by its type and by what the allocators and the device say.
/// LibTorch gives a wrong shape and a failing library call one type, and TorchScript drops the
/// types altogether. Make it before the work that may fail.
class FaultWatch {
 public:
  explicit FaultWatch(c10::Device device);

  /// `worked_before` says that the same operation has succeeded in this process.
  FaultOrigin origin_of(const c10::Error& error, bool worked_before) const;

 private:
  c10::Device device_;
  int64_t failed_allocations_;
};

/// Runs a phase's backward pass, and throws LibTorch's error as the type that stands for its
/// origin. `where` names the phase.
void watch_backward_pass(const std::string& where, c10::Device device, bool worked_before,
                         const std::function<void()>& pass);

}  // namespace lockstep
