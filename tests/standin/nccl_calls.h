#pragma once

#include <mpi.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/nccl/api.h"

struct lockstep::nccl::Comm {
  MPI_Comm mpi = MPI_COMM_NULL;
  int rank = 0;
  int size = 0;
  std::atomic<Result> error = kSuccess;
  std::atomic<bool> ended = false;
};

namespace lockstep::standin {

/// What all ranks must agree on in one call of NCCL.
struct NcclSignature {
  enum Kind : int { kAllReduce, kReduce, kBroadcast, kAllGather, kSend, kReceive };
  Kind kind;
  nccl::Type type;
  size_t count;
  int64_t root = -1;

  bool operator==(const NcclSignature&) const = default;
};

struct NcclCall {
  NcclSignature signature;
  const void* from;
  void* to;
  nccl::Comm* comm;
  int stream;
  int peer = -1;  ///< Of a send or a receive.
};

/// Carries out the calls of one group over MPI, at once, and reports any that breaks NCCL's rules.
/// If a rank that takes part hangs, or is told to, the streams of all hang instead.
void run_nccl_group(const std::vector<NcclCall>& calls);

/// Collective. The bytes of every rank, end to end; all must give as many.
std::vector<std::byte> gather_bytes(const nccl::Comm& comm, const void* mine, size_t bytes);

}  // namespace lockstep::standin
