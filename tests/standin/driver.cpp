// What lockstep asks of NVIDIA's driver and of LibTorch's CUDA library.
#include <fmt/format.h>

#include <cstdlib>

#include "device/cuda_driver.h"
#include "standin/memory.h"
#include "standin/standin.h"

namespace standin = lockstep::standin;
using lockstep::cuda_driver::kSuccess;

namespace {

int write_text(char* buffer, int length, const std::string& text) {
  buffer[text.copy(buffer, length - 1)] = '\0';
  return kSuccess;
}

}  // namespace

extern "C" {

int cuInit(unsigned /*flags*/) {
  constexpr int kNoDevice = 100;
  return standin::gpu_count() > 0 ? kSuccess : kNoDevice;
}

int cuGetErrorString(int /*status*/, const char** text) {
  *text = "no CUDA-capable device is detected";
  return kSuccess;
}

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return kSuccess;
}

int cuDeviceGetCount(int* count) {
  *count = standin::gpu_count();
  return kSuccess;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return kSuccess;
}

int cuDeviceGetName(char* name, int length, int /*device*/) {
  const char* chosen = std::getenv("STANDIN_NAME");
  return write_text(name, length, chosen != nullptr ? chosen : "Stand-in");
}

int cuDeviceGetUuid_v2(lockstep::cuda_driver::Uuid* uuid, int device) {
  uuid->fill(static_cast<char>(device));
  return kSuccess;
}

int cuDeviceTotalMem_v2(size_t* bytes, int /*device*/) {
  *bytes = standin::memory_bytes();
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = attribute == lockstep::cuda_driver::kComputeCapabilityMajor ? 9 : 0;
  return kSuccess;
}

int cuDeviceGetPCIBusId(char* address, int length, int device) {
  return write_text(address, length, fmt::format("FFFF:{:02X}:00.0", device));
}

// A stream's handle is its number.
int32_t aoti_torch_get_current_cuda_stream(int32_t /*device*/, void** stream) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  *stream = reinterpret_cast<void*>(intptr_t{standin::thread_state().stream});
  return 0;
}

}  // extern "C"
