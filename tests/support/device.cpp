#include "support/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include <cstdlib>

#include "core/error.h"

namespace lockstep::testing {

std::string test_device_name() {
  const char* given = std::getenv("LOCKSTEP_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
  std::string name = given != nullptr ? given : "cpu";
  if (name != "cpu" && name != "cuda" && name != "standin") {
    fail_input("LOCKSTEP_TEST_DEVICE must be cpu, cuda or standin, but is '{}'", name);
  }
  return name;
}

c10::Device test_device() {
  if (test_device_name() == "cpu") return c10::kCPU;
  const c10::DeviceType type = test_device_name() == "cuda" ? c10::kCUDA : c10::kPrivateUse1;
  if (at::getAccelerator() != type || at::accelerator::deviceCount() == 0) {
    fail_input("LOCKSTEP_TEST_DEVICE is {}, but this program finds none", test_device_name());
  }
  at::globalContext().setAllowTF32CuBLAS(false);
  at::globalContext().setAllowTF32CuDNN(false);
  return {type, at::accelerator::getDeviceIndex()};
}

}  // namespace lockstep::testing
