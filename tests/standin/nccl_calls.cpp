#include "standin/nccl_calls.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <chrono>
#include <cstring>
#include <list>
#include <thread>

#include "standin/memory.h"
#include "standin/standin.h"
#include "standin/steps.h"
#include "standin/timeline.h"

namespace lockstep::standin {
namespace {

using enum NcclSignature::Kind;

// What a rank tells its peers before any data moves.
struct Announcement {
  NcclSignature signature;
  bool hangs;
};

at::ScalarType scalar_type_of(nccl::Type type) {
  switch (type) {
    case nccl::kUint8:
      return at::kByte;
    case nccl::kFloat32:
      return at::kFloat;
    case nccl::kFloat64:
      return at::kDouble;
    case nccl::kBfloat16:
      return at::kBFloat16;
  }
  report_fault("NCCL", fmt::format("the stand-in lacks the type {}", static_cast<int>(type)));
}

size_t bytes_of(const NcclSignature& signature) {
  return signature.count * c10::elementSize(scalar_type_of(signature.type));
}

std::string describe(const NcclSignature& it) {
  constexpr std::array kNames = {"ncclAllReduce", "ncclReduce", "ncclBroadcast",
                                 "ncclAllGather", "ncclSend",   "ncclRecv"};
  return fmt::format("{} of {} {}{}", kNames[it.kind], it.count,
                     c10::toString(scalar_type_of(it.type)),
                     it.root < 0 ? "" : fmt::format(" with root {}", it.root));
}

// It naps, since the ranks may outnumber the cores.
void await(std::vector<MPI_Request>& requests) {
  for (int done = 0;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    for (int pass = 0; pass < 20; ++pass) {
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
      if (done != 0) return requests.clear();
    }
  }
}

Announcement announce(const NcclCall& call) {
  if (fault_is_due("fail-link")) call.comm->error = nccl::kRemoteError;
  return {call.signature, mark_of(call.stream).never_reached || fault_is_due("hang-link") ||
                              fault_is_due("fail-link")};
}

void check_agreement(const NcclSignature& mine, const NcclSignature& theirs, int rank, int peer) {
  if (mine == theirs) return;
  report_fault("NCCL", fmt::format("rank {} calls {}, but rank {} calls {}", rank, describe(mine),
                                   peer, describe(theirs)));
}

void check_overlap(const NcclCall& call, size_t from_bytes, size_t to_bytes) {
  const std::byte* from = host_address(call.from);
  const std::byte* to = host_address(call.to);
  const size_t own_place = call.signature.kind == kAllGather ? call.comm->rank * from_bytes : 0;
  if (from == to + own_place || from + from_bytes <= to || to + to_bytes <= from) return;
  report_fault("NCCL", describe(call.signature) + " has buffers that overlap, but not in place");
}

// NCCL promises no order, so this one is unlike the order of the ranks.
void add_ranks(std::vector<std::byte>& all, const NcclCall& call) {
  const c10::InferenceMode no_grad;
  const at::Tensor terms =
      at::from_blob(all.data(), {call.comm->size, static_cast<int64_t>(call.signature.count)},
                    scalar_type_of(call.signature.type));
  for (int rank = call.comm->size - 1; rank > 0; --rank) terms[rank - 1].add_(terms[rank]);
}

void run_collective(const NcclCall& call) {
  const nccl::Comm& comm = *call.comm;
  const auto [kind, type, count, root] = call.signature;
  const size_t bytes = bytes_of(call.signature);
  const size_t to_bytes = kind == kAllGather ? bytes * comm.size : bytes;
  const bool gives = kind != kBroadcast || root == comm.rank;
  const bool gets = kind != kReduce || root == comm.rank;
  check_overlap(call, bytes, to_bytes);
  if (gives) note_access(call.from, bytes, false, call.stream, describe(call.signature));
  if (gets) note_access(call.to, to_bytes, true, call.stream, describe(call.signature));

  const Announcement mine = announce(call);
  const std::vector<std::byte> announcements = gather_bytes(comm, &mine, sizeof mine);
  for (int peer = 0; peer < comm.size; ++peer) {
    Announcement theirs = mine;
    std::memcpy(&theirs, &announcements[peer * sizeof theirs], sizeof theirs);
    check_agreement(mine.signature, theirs.signature, comm.rank, peer);
    if (theirs.hangs) hang_stream(call.stream);
  }
  if (bytes == 0) return;
  std::vector<std::byte> all = gather_bytes(comm, host_address(gives ? call.from : call.to), bytes);
  if (kind == kAllReduce || kind == kReduce) add_ranks(all, call);
  if (gets)
    std::memcpy(host_address(call.to), &all[kind == kBroadcast ? root * bytes : 0], to_bytes);
}

// Between two ranks, sends and receives pair up in the order in which they were called.
void run_transfers(const std::vector<NcclCall>& calls) {
  std::vector<MPI_Request> requests;
  std::vector<Announcement> mine(calls.size());
  std::vector<Announcement> theirs(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    const NcclCall& call = calls[i];
    const int other_kind = call.signature.kind == kSend ? kReceive : kSend;
    mine[i] = announce(call);
    MPI_Isend(&mine[i], sizeof mine[i], MPI_BYTE, call.peer, call.signature.kind, call.comm->mpi,
              &requests.emplace_back());
    MPI_Irecv(&theirs[i], sizeof theirs[i], MPI_BYTE, call.peer, other_kind, call.comm->mpi,
              &requests.emplace_back());
  }
  await(requests);
  for (size_t i = 0; i < calls.size(); ++i) {
    const NcclCall& call = calls[i];
    const bool sends = call.signature.kind == kSend;
    const auto bytes = static_cast<int>(bytes_of(call.signature));
    theirs[i].signature.kind = call.signature.kind;
    check_agreement(call.signature, theirs[i].signature, call.comm->rank, call.peer);
    note_access(sends ? call.from : call.to, bytes, !sends, call.stream, describe(call.signature));
    if (mine[i].hangs || theirs[i].hangs) hang_stream(call.stream);
    if (sends) {
      MPI_Isend(host_address(call.from), bytes, MPI_BYTE, call.peer, 0, call.comm->mpi,
                &requests.emplace_back());
    } else {
      MPI_Irecv(host_address(call.to), bytes, MPI_BYTE, call.peer, 0, call.comm->mpi,
                &requests.emplace_back());
    }
  }
  await(requests);
}

}  // namespace

std::vector<std::byte> gather_bytes(const nccl::Comm& comm, const void* mine, size_t bytes) {
  std::vector<std::byte> all(bytes * comm.size);
  std::vector<MPI_Request> requests(1);
  MPI_Iallgather(mine, static_cast<int>(bytes), MPI_BYTE, all.data(), static_cast<int>(bytes),
                 MPI_BYTE, comm.mpi, requests.data());
  await(requests);
  return all;
}

void run_nccl_group(const std::vector<NcclCall>& calls) {
  if (calls.empty()) return;
  count_operator("nccl");
  std::vector<NcclCall> transfers;
  for (const NcclCall& call : calls) {
    if (call.stream != calls[0].stream) report_fault("NCCL", "one group uses several streams");
    if (call.peer >= 0) {
      transfers.push_back(call);
    } else {
      run_collective(call);
    }
  }
  run_transfers(transfers);
}

}  // namespace lockstep::standin
