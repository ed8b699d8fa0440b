#pragma once

#include <array>
#include <cstddef>

/// The part of cuda.h that describes GPUs. Declaring it here spares a build the CUDA toolkit, and
/// tests/device/abi_test.cpp compares it with NVIDIA's header.
namespace lockstep::cuda_driver {

using Uuid = std::array<char, 16>;

constexpr int kSuccess = 0;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;

struct Api {
  int (*init)(unsigned flags);
  int (*error_string)(int status, const char** text);
  int (*version)(int* version);
  int (*device_count)(int* count);
  int (*device)(int* device, int index);
  int (*name)(char* name, int length, int device);
  int (*uuid)(Uuid* uuid, int device);
  int (*memory)(size_t* bytes, int device);
  int (*attribute)(int* value, int attribute, int device);
  int (*pci_address)(char* address, int length, int device);
};

/// Returns the driver's functions, or null on a host that has no NVIDIA driver.
const Api* api();

}  // namespace lockstep::cuda_driver
