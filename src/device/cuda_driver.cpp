#include "device/cuda_driver.h"

#include <optional>

#include "device/shared_library.h"

namespace lockstep::cuda_driver {
namespace {

std::optional<Api> load_api() {
  const SharedLibrary library("libcuda.so.1");
  if (!library.has("cuInit")) return std::nullopt;
  Api api{};
  library.bind(api.init, "cuInit");
  library.bind(api.error_string, "cuGetErrorString");
  library.bind(api.version, "cuDriverGetVersion");
  library.bind(api.device_count, "cuDeviceGetCount");
  library.bind(api.device, "cuDeviceGet");
  library.bind(api.name, "cuDeviceGetName");
  library.bind(api.uuid, "cuDeviceGetUuid_v2");  // It tells the slices of a MIG GPU apart.
  library.bind(api.memory, "cuDeviceTotalMem_v2");
  library.bind(api.attribute, "cuDeviceGetAttribute");
  library.bind(api.pci_address, "cuDeviceGetPCIBusId");
  return api;
}

}  // namespace

const Api* api() {
  static const std::optional<Api> loaded = load_api();
  return loaded ? &*loaded : nullptr;
}

}  // namespace lockstep::cuda_driver
