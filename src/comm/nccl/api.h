#pragma once

#include <array>
#include <cstddef>
#include <string>

/// The part of nccl.h that lockstep calls, which has not changed since NCCL 2.14. Declaring it here
/// lets a build use whichever NCCL its PyTorch brings, and tests/device/abi_test.cpp compares it
/// with NVIDIA's header.
namespace lockstep::nccl {

struct UniqueId {
  std::array<char, 128> bytes;
};
struct Comm;

enum Result : int { kSuccess = 0, kRemoteError = 6, kInvalidUsage = 5, kInProgress = 7 };
enum Type : int { kUint8 = 1, kFloat32 = 7, kFloat64 = 8, kBfloat16 = 9 };
enum Operation : int { kSum = 0 };

/// Each `stream` is a cudaStream_t.
struct Api {
  Result (*version)(int* version);
  const char* (*error_string)(Result result);
  const char* (*last_error)(Comm* comm);
  Result (*unique_id)(UniqueId* id);
  Result (*init_rank)(Comm** comm, int ranks, UniqueId id, int rank);
  Result (*async_error)(Comm* comm, Result* error);
  Result (*destroy)(Comm* comm);
  Result (*abort)(Comm* comm);
  Result (*group_start)();
  Result (*group_end)();
  Result (*all_reduce)(const void* from, void* to, size_t count, Type type, Operation operation,
                       Comm* comm, void* stream);
  Result (*reduce)(const void* from, void* to, size_t count, Type type, Operation operation,
                   int root, Comm* comm, void* stream);
  Result (*broadcast)(const void* from, void* to, size_t count, Type type, int root, Comm* comm,
                      void* stream);
  Result (*all_gather)(const void* from, void* to, size_t count, Type type, Comm* comm,
                       void* stream);
  Result (*send)(const void* from, size_t count, Type type, int peer, Comm* comm, void* stream);
  Result (*receive)(void* to, size_t count, Type type, int peer, Comm* comm, void* stream);
};

/// Returns NCCL's functions. Throws an `InputError` if the library cannot be loaded.
const Api& api();

/// Throws, in NCCL's own words, unless `result` is a success.
void check(Result result);

/// Returns NCCL's version, such as "2.28.9", or why there is no NCCL.
std::string describe_version();

}  // namespace lockstep::nccl
