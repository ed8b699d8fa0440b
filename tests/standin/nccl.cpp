// NCCL's interface. It checks each call by itself, and nccl_calls.cpp checks the ranks' agreement.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>
#include <span>

#include "standin/memory.h"
#include "standin/nccl_calls.h"
#include "standin/standin.h"

namespace lockstep::standin {
namespace {

thread_local int group_depth = 0;
thread_local std::vector<NcclCall> grouped_calls;

void demand(bool rule_holds, const char* rule) {
  if (!rule_holds) report_fault("NCCL", rule);
}

void launch_group() {
  static std::mutex in_use;
  const std::unique_lock lock(in_use, std::try_to_lock);
  demand(lock.owns_lock(), "two threads use a communicator at once");
  run_nccl_group(std::exchange(grouped_calls, {}));
}

nccl::Result queue_call(const NcclSignature& signature, const void* from, void* to,
                        nccl::Comm* comm, void* stream, int peer = -1) {
  demand(comm != nullptr && !comm->ended, "the communicator has been destroyed");
  demand(signature.root < comm->size && peer < comm->size, "a root or a peer is no rank");
  demand(peer != comm->rank || group_depth > 0, "a rank's transfer to itself needs a group");
  grouped_calls.push_back(
      {signature, from, to, comm, static_cast<int>(reinterpret_cast<intptr_t>(stream)), peer});
  if (group_depth == 0) launch_group();
  return nccl::kSuccess;
}

nccl::Result end_communicator(nccl::Comm* comm) {
  demand(!comm->ended.exchange(true), "the communicator is ended twice");
  return nccl::kSuccess;
}

// Collective. As in NCCL, two ranks may share a GPU only if their host ids differ.
bool gpus_are_distinct(const nccl::Comm& comm) {
  const char* host = std::getenv("NCCL_HOSTID");
  const size_t mine = std::hash<std::string>()(
      fmt::format("{} {}", host != nullptr ? host : "", +thread_state().device));
  const std::vector<std::byte> bytes = gather_bytes(comm, &mine, sizeof mine);
  const auto* all = reinterpret_cast<const size_t*>(bytes.data());
  return std::ssize(std::set(all, all + comm.size)) == comm.size;
}

}  // namespace

extern "C" {

nccl::Result ncclGetVersion(int* version) {
  *version = 22809;
  return nccl::kSuccess;
}

const char* ncclGetErrorString(nccl::Result result) {
  return result == nccl::kRemoteError ? "remote process exited or there was a network error"
                                      : "invalid usage";
}

const char* ncclGetLastError(nccl::Comm* /*comm*/) {
  return "";
}

nccl::Result ncclGetUniqueId(nccl::UniqueId* id) {
  *id = {};
  // Real ids hold zero bytes too, so this one has its content after some.
  fmt::format_to(&id->bytes[100], "{}", ::getpid());
  return nccl::kSuccess;
}

nccl::Result ncclCommInitRank(nccl::Comm** comm, int ranks, nccl::UniqueId id, int rank) {
  *comm = new nccl::Comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &(*comm)->mpi);
  MPI_Comm_rank((*comm)->mpi, &(*comm)->rank);
  MPI_Comm_size((*comm)->mpi, &(*comm)->size);
  demand(rank == (*comm)->rank && ranks == (*comm)->size, "the ranks are not those of MPI");
  const std::vector<std::byte> ids = gather_bytes(**comm, &id, sizeof id);
  demand(id.bytes[100] != 0 && std::ranges::equal(std::as_bytes(std::span(id.bytes)),
                                                  std::span(ids).first(sizeof id)),
         "the ranks were given different ids");
  note_use_of(thread_state().device);
  return gpus_are_distinct(**comm) ? nccl::kSuccess : nccl::kInvalidUsage;
}

nccl::Result ncclCommGetAsyncError(nccl::Comm* comm, nccl::Result* error) {
  demand(!comm->ended, "the communicator has been destroyed");
  *error = comm->error;
  return nccl::kSuccess;
}

nccl::Result ncclCommDestroy(nccl::Comm* comm) {
  demand(group_depth == 0, "a group was never ended");
  return end_communicator(comm);
}

nccl::Result ncclCommAbort(nccl::Comm* comm) {
  return end_communicator(comm);
}

nccl::Result ncclGroupStart() {
  ++group_depth;
  return nccl::kSuccess;
}

nccl::Result ncclGroupEnd() {
  demand(group_depth > 0, "a group is ended that never started");
  if (--group_depth == 0) launch_group();
  return nccl::kSuccess;
}

nccl::Result ncclAllReduce(const void* from, void* to, size_t count, nccl::Type type,
                           nccl::Operation operation, nccl::Comm* comm, void* stream) {
  demand(operation == nccl::kSum, "the stand-in only sums");
  return queue_call({NcclSignature::kAllReduce, type, count}, from, to, comm, stream);
}

nccl::Result ncclReduce(const void* from, void* to, size_t count, nccl::Type type,
                        nccl::Operation operation, int root, nccl::Comm* comm, void* stream) {
  demand(operation == nccl::kSum, "the stand-in only sums");
  return queue_call({NcclSignature::kReduce, type, count, root}, from, to, comm, stream);
}

nccl::Result ncclBroadcast(const void* from, void* to, size_t count, nccl::Type type, int root,
                           nccl::Comm* comm, void* stream) {
  return queue_call({NcclSignature::kBroadcast, type, count, root}, from, to, comm, stream);
}

nccl::Result ncclAllGather(const void* from, void* to, size_t count, nccl::Type type,
                           nccl::Comm* comm, void* stream) {
  return queue_call({NcclSignature::kAllGather, type, count}, from, to, comm, stream);
}

nccl::Result ncclSend(const void* from, size_t count, nccl::Type type, int peer, nccl::Comm* comm,
                      void* stream) {
  return queue_call({NcclSignature::kSend, type, count}, from, nullptr, comm, stream, peer);
}

nccl::Result ncclRecv(void* to, size_t count, nccl::Type type, int peer, nccl::Comm* comm,
                      void* stream) {
  return queue_call({NcclSignature::kReceive, type, count}, nullptr, to, comm, stream, peer);
}

}  // extern "C"
}  // namespace lockstep::standin
