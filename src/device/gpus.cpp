#include "device/gpus.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "core/error.h"
#include "device/cuda_driver.h"

namespace lockstep {
namespace {

std::string cuda_version_text(int64_t version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

void check_driver(const cuda_driver::Api& driver, int status) {
  if (status == cuda_driver::kSuccess) return;
  const char* text = nullptr;
  driver.error_string(status, &text);
  fail("{}", text != nullptr ? text : fmt::format("the NVIDIA driver gives error {}", status));
}

std::string uuid_text(const cuda_driver::Uuid& uuid) {
  std::string text = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<uint8_t>(uuid[i]));
  }
  return text;
}

Gpu describe_gpu(const cuda_driver::Api& driver, int index) {
  int device = 0;
  int major = 0;
  int minor = 0;
  size_t bytes = 0;
  cuda_driver::Uuid uuid{};
  std::array<char, 256> name{};
  std::array<char, 32> address{};
  check_driver(driver, driver.device(&device, index));
  for (const int status : {driver.uuid(&uuid, device), driver.memory(&bytes, device),
                           driver.name(name.data(), name.size() - 1, device),
                           driver.attribute(&major, cuda_driver::kComputeCapabilityMajor, device),
                           driver.attribute(&minor, cuda_driver::kComputeCapabilityMinor, device),
                           driver.pci_address(address.data(), address.size() - 1, device)}) {
    check_driver(driver, status);
  }
  std::ranges::transform(address, address.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return {uuid_text(uuid), name.data(), fmt::format("{}.{}", major, minor), address.data(),
          static_cast<int64_t>(bytes)};
}

std::vector<Gpu> list_gpus(const cuda_driver::Api& driver) {
  int count = 0;
  check_driver(driver, driver.init(0));
  check_driver(driver, driver.device_count(&count));
  if (count == 0) fail("the NVIDIA driver shows no GPU");
  if (at::accelerator::deviceCount() == 0) {
    fail("PyTorch cannot use the driver's GPUs: {}; install a PyTorch for that driver",
         describe_cuda());
  }
  std::vector<Gpu> gpus;
  for (int index = 0; index < count; ++index) gpus.push_back(describe_gpu(driver, index));
  return gpus;
}

}  // namespace

bool built_for_gpus() {
  return at::getAccelerator().has_value();
}

GpuSurvey survey_gpus() {
  if (!built_for_gpus()) {
    return {.why_none =
                "this is the CPU build; `launch/setup --python PATH` makes one for a PyTorch with "
                "CUDA, and `launch/setup cuda` one that brings its own"};
  }
  const cuda_driver::Api* driver = cuda_driver::api();
  if (driver == nullptr) return {.why_none = "no NVIDIA driver is loaded"};
  try {
    return {list_gpus(*driver)};
  } catch (const Error& error) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return {.why_none =
                error.what() +
                (visible != nullptr ? fmt::format(" (CUDA_VISIBLE_DEVICES={})", visible) : "")};
  }
}

std::string describe_cuda() {
  const std::string used = at::detail::getCUDAHooks().hasCUDART()
                               ? cuda_version_text(at::detail::getCUDAHooks().versionCUDART())
                               : "none";
  int supported = 0;
  const cuda_driver::Api* driver = cuda_driver::api();
  if (driver == nullptr || driver->version(&supported) != cuda_driver::kSuccess) {
    return fmt::format("LibTorch uses {}, and there is no driver", used);
  }
  return fmt::format("LibTorch uses {}, and the driver supports CUDA up to {}", used,
                     cuda_version_text(supported));
}

c10::Device use_gpu(int index) {
  const c10::Device device(at::getAccelerator(/*checked=*/true).value(),
                           static_cast<c10::DeviceIndex>(index));
  at::globalContext().lazyInitDevice(device.type());
  at::accelerator::setDeviceIndex(device.index());
  return device;
}

}  // namespace lockstep
