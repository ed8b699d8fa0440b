#pragma once

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include <mutex>

namespace lockstep {

/// A user's module may draw on the CPU while it runs on an accelerator, as LayerDrop does. This
/// gives the CPU's default generator the seed that the engine gave the accelerator's for the call.
inline void seed_host_generator_like(at::Device device) {
  if (!at::accelerator::isAccelerator(device.type())) return;
  const uint64_t seed = at::globalContext().defaultGenerator(device).current_seed();
  at::Generator host = at::globalContext().defaultGenerator(at::kCPU);
  const std::scoped_lock lock(host.mutex());
  host.set_current_seed(~seed);  // Another seed, in case both generators are of one kind.
}

}  // namespace lockstep
