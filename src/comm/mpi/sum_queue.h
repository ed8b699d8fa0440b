#pragma once

#include <atomic>
#include <cfenv>
#include <deque>
#include <memory>
#include <vector>

#include "comm/mpi/requests.h"
#include "comm/sum_tree.h"

namespace lockstep {

/// One all-reduce of host memory; see `Communicator::all_reduce`.
struct HostSum {
  std::vector<std::byte*> parts;
  size_t bytes = 0;  ///< The size of each part.
  bool is_double = false;
  SumPlan plan;
  int64_t divisor = 1;
  bool compress = false;  ///< Compression needs float32, and one part a rank.
  /// Rank r adds the bytes between offsets r and r + 1. If this is empty, the shards are even.
  std::vector<size_t> shard_offsets;
  bool gather = true;           ///< Whether each rank then sends its sums to the others.
  std::shared_ptr<void> owner;  ///< Keeps the parts alive for as long as MPI may touch them.

  /// The caller's treatment of denormals, which must hold whichever thread does the adding.
  std::fenv_t arithmetic{};
  std::atomic<size_t> rounds_left = 0;
};

/// Runs all-reduces in which MPI only moves bytes. Each is cut into one shard a rank, and a round
/// takes one slice of every shard. Every rank sends each slice of its parts to that slice's owner,
/// who adds them as the plan says and sends the result to all. So every rank gets the same bits,
/// wherever the cuts fall. A reduce-scatter has its shards given, and leaves out the all-gather.
///
/// Only a few rounds receive at once, which bounds the extra memory and keeps it in the cache.
/// The queue is not thread-safe, and never blocks.
class SumQueue {
 public:
  SumQueue(MPI_Comm comm, size_t window);

  void push(const std::shared_ptr<HostSum>& sum);
  /// Returns whether any round moved on.
  bool advance();
  bool empty() const { return queued_.empty() && scattering_.empty() && gathering_.empty(); }

 private:
  struct Round {
    std::shared_ptr<HostSum> sum;
    size_t begin = 0;  // The offset of the slice within each shard.
    size_t slice_bytes = 0;
    std::vector<MPI_Request> requests;
    std::vector<std::byte> inbox;
    std::vector<std::byte> compressed;
    std::vector<std::byte*> slices;  // The first part's slices by rank, as they are sent.
    std::vector<std::byte*> terms;   // This rank's slice of every part of the plan.

    size_t offset_of(int rank) const;
    size_t bytes_of(int rank) const;
    size_t wire_bytes_of(int rank) const { return bytes_of(rank) / (sum->compress ? 2 : 1); }
  };

  std::vector<std::byte> take_buffer(size_t bytes);
  void find_slices(Round& round);
  void scatter(Round& round);
  void add_and_gather(Round& round);
  void complete(Round& round);

  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 1;
  size_t window_;
  // Each stage starts its rounds in order on every rank, which is what pairs up their messages.
  std::deque<Round> queued_;
  std::deque<Round> scattering_;
  std::deque<Round> gathering_;
  std::vector<std::vector<std::byte>> spare_buffers_;
};

}  // namespace lockstep
