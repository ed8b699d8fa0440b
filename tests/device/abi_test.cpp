// lockstep declares the few functions of NCCL and the driver that it calls. This compares those
// declarations with NVIDIA's headers, where the machine has them.
#include <gtest/gtest.h>

#include <tuple>
#include <type_traits>

#include "comm/nccl/api.h"
#include "device/cuda_driver.h"

#if __has_include(<nccl.h>) && __has_include(<cuda.h>)
#include <cuda.h>
#include <nccl.h>

namespace lockstep {
namespace {

// How a type is passed: as a pointer or by value, and in how many bytes.
template <class T>
std::pair<bool, size_t> passing_of() {
  if constexpr (std::is_pointer_v<T>)
    return {true, 0};
  else
    return {false, sizeof(T)};
}

template <class Result, class... Parameters>
std::vector<std::pair<bool, size_t>> calling_convention(Result (* /*function*/)(Parameters...)) {
  return {passing_of<Result>(), passing_of<Parameters>()...};
}

#define EXPECT_CALLED_ALIKE(ours, theirs) \
  EXPECT_EQ(calling_convention(ours), calling_convention(decltype(&(theirs)){}))

TEST(Declarations, MatchNccl) {
  const nccl::Api api{};
  EXPECT_CALLED_ALIKE(api.version, ncclGetVersion);
  EXPECT_CALLED_ALIKE(api.error_string, ncclGetErrorString);
  EXPECT_CALLED_ALIKE(api.last_error, ncclGetLastError);
  EXPECT_CALLED_ALIKE(api.unique_id, ncclGetUniqueId);
  EXPECT_CALLED_ALIKE(api.init_rank, ncclCommInitRank);
  EXPECT_CALLED_ALIKE(api.async_error, ncclCommGetAsyncError);
  EXPECT_CALLED_ALIKE(api.destroy, ncclCommDestroy);
  EXPECT_CALLED_ALIKE(api.abort, ncclCommAbort);
  EXPECT_CALLED_ALIKE(api.group_start, ncclGroupStart);
  EXPECT_CALLED_ALIKE(api.group_end, ncclGroupEnd);
  EXPECT_CALLED_ALIKE(api.all_reduce, ncclAllReduce);
  EXPECT_CALLED_ALIKE(api.reduce, ncclReduce);
  EXPECT_CALLED_ALIKE(api.broadcast, ncclBroadcast);
  EXPECT_CALLED_ALIKE(api.all_gather, ncclAllGather);
  EXPECT_CALLED_ALIKE(api.send, ncclSend);
  EXPECT_CALLED_ALIKE(api.receive, ncclRecv);
  using Numbers = std::vector<int>;
  EXPECT_EQ((Numbers{nccl::kSuccess, nccl::kInvalidUsage, nccl::kRemoteError, nccl::kInProgress}),
            (Numbers{ncclSuccess, ncclInvalidUsage, ncclRemoteError, ncclInProgress}));
  EXPECT_EQ((Numbers{nccl::kUint8, nccl::kFloat32, nccl::kFloat64, nccl::kBfloat16, nccl::kSum}),
            (Numbers{ncclUint8, ncclFloat32, ncclFloat64, ncclBfloat16, ncclSum}));
}

TEST(Declarations, MatchTheDriver) {
  const cuda_driver::Api api{};
  EXPECT_CALLED_ALIKE(api.init, cuInit);
  EXPECT_CALLED_ALIKE(api.error_string, cuGetErrorString);
  EXPECT_CALLED_ALIKE(api.version, cuDriverGetVersion);
  EXPECT_CALLED_ALIKE(api.device_count, cuDeviceGetCount);
  EXPECT_CALLED_ALIKE(api.device, cuDeviceGet);
  EXPECT_CALLED_ALIKE(api.name, cuDeviceGetName);
  EXPECT_CALLED_ALIKE(api.uuid, cuDeviceGetUuid_v2);
  EXPECT_CALLED_ALIKE(api.memory, cuDeviceTotalMem_v2);
  EXPECT_CALLED_ALIKE(api.attribute, cuDeviceGetAttribute);
  EXPECT_CALLED_ALIKE(api.pci_address, cuDeviceGetPCIBusId);
  EXPECT_EQ(sizeof(cuda_driver::Uuid), sizeof(CUuuid));
  EXPECT_EQ(cuda_driver::kSuccess, CUDA_SUCCESS);
  EXPECT_EQ(cuda_driver::kComputeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(cuda_driver::kComputeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

}  // namespace
}  // namespace lockstep

#else

TEST(Declarations, MatchNvidiasHeaders) {
  GTEST_SKIP() << "needs nccl.h and cuda.h, from the CUDA toolkit";
}

#endif
