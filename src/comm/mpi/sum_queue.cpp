#include "comm/mpi/sum_queue.h"

#include <algorithm>

#include "comm/sum_kernel.h"

namespace lockstep {
namespace {

constexpr int kScatterTag = 1;
constexpr int kGatherTag = 2;
constexpr size_t kCacheLine = 64;
constexpr size_t kInboxBytes = size_t{1} << 20;
constexpr size_t kShortestFullSlice = size_t{64} << 10;

size_t divide_up(size_t value, size_t divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace

size_t SumQueue::Round::offset_of(int rank) const {
  return std::min(sum->shard_offsets[rank] + begin, sum->shard_offsets[rank + 1]);
}

size_t SumQueue::Round::bytes_of(int rank) const {
  return std::min(slice_bytes, sum->shard_offsets[rank + 1] - offset_of(rank));
}

SumQueue::SumQueue(MPI_Comm comm, size_t window) : comm_(comm), window_(window) {
  check_mpi(MPI_Comm_rank(comm, &rank_));
  check_mpi(MPI_Comm_size(comm, &size_));
}

void SumQueue::push(const std::shared_ptr<HostSum>& sum) {
  if (sum->bytes == 0) return;
  std::fegetenv(&sum->arithmetic);
  if (sum->shard_offsets.empty()) {
    const size_t even = divide_up(sum->bytes, size_ * kCacheLine) * kCacheLine;
    for (int rank = 0; rank <= size_; ++rank)
      sum->shard_offsets.push_back(std::min(rank * even, sum->bytes));
  }
  size_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) {
    longest = std::max(longest, sum->shard_offsets[rank + 1] - sum->shard_offsets[rank]);
  }
  const size_t rounds =
      divide_up(longest, std::max(kInboxBytes / sum->plan.parts(), kShortestFullSlice));
  const size_t slice = divide_up(longest, rounds * kCacheLine) * kCacheLine;
  for (size_t begin = 0; begin < longest; begin += slice) {
    queued_.push_back({.sum = sum, .begin = begin, .slice_bytes = slice});
    ++sum->rounds_left;
  }
}

bool SumQueue::advance() {
  const auto promote = [](std::deque<Round>& from, std::deque<Round>& to) -> Round& {
    to.push_back(std::move(from.front()));
    from.pop_front();
    return to.back();
  };
  for (bool moved = false;; moved = true) {
    if (!queued_.empty() && scattering_.size() < window_) {
      scatter(promote(queued_, scattering_));
    } else if (!scattering_.empty() && all_complete(scattering_.front().requests)) {
      add_and_gather(promote(scattering_, gathering_));
    } else if (!gathering_.empty() && all_complete(gathering_.front().requests)) {
      complete(gathering_.front());
      gathering_.pop_front();
    } else {
      return moved;
    }
  }
}

std::vector<std::byte> SumQueue::take_buffer(size_t bytes) {
  std::vector<std::byte> buffer;
  if (!spare_buffers_.empty()) {
    buffer = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  if (buffer.size() < bytes) buffer.resize(bytes);
  return buffer;
}

// A rank's own slice is rounded like the rest, or the result would depend on where the cuts fall.
void SumQueue::find_slices(Round& round) {
  size_t total = 0;
  for (int rank = 0; rank < size_; ++rank) {
    round.slices.push_back(round.sum->parts[0] + round.offset_of(rank));
    total += round.wire_bytes_of(rank);
  }
  if (!round.sum->compress) return;
  round.compressed = take_buffer(total);
  std::byte* next = round.compressed.data();
  for (int rank = 0; rank < size_; ++rank) {
    to_bfloat16(reinterpret_cast<float*>(round.slices[rank]), round.bytes_of(rank) / sizeof(float),
                reinterpret_cast<uint16_t*>(next));
    round.slices[rank] = next;
    next += round.wire_bytes_of(rank);
  }
}

void SumQueue::scatter(Round& round) {
  const HostSum& sum = *round.sum;
  find_slices(round);
  const auto slice = [&](int part, int rank) {
    return part == 0 ? round.slices[rank] : sum.parts[part] + round.offset_of(rank);
  };
  const size_t mine = round.wire_bytes_of(rank_);
  round.inbox = take_buffer((sum.plan.parts() - sum.parts.size()) * mine);

  std::byte* next = round.inbox.data();
  for (int peer = 0; peer < size_; ++peer) {
    for (int part = 0; part < sum.plan.parts_of(peer); ++part) {
      if (peer == rank_) {
        round.terms.push_back(slice(part, rank_));
        continue;
      }
      round.terms.push_back(next);
      receive_bytes(next, mine, peer, kScatterTag, comm_, round.requests);
      next += mine;
    }
  }
  // Each rank starts with its neighbour, so that they do not all send to the same one at once.
  for (int step = 1; step < size_; ++step) {
    const int peer = (rank_ + step) % size_;
    for (int part = 0; part < sum.plan.parts_of(rank_); ++part) {
      send_bytes(slice(part, peer), round.wire_bytes_of(peer), peer, kScatterTag, comm_,
                 round.requests);
    }
  }
}

void SumQueue::add_and_gather(Round& round) {
  const HostSum& sum = *round.sum;
  std::byte* result = round.slices[rank_];
  const size_t mine = round.wire_bytes_of(rank_);
  std::fenv_t previous;
  std::fegetenv(&previous);
  std::fesetenv(&sum.arithmetic);
  if (sum.compress) {
    sum_bfloat16(round.terms, mine / sizeof(uint16_t), sum.divisor,
                 reinterpret_cast<uint16_t*>(result));
  } else {
    sum_parts(sum.plan, round.terms, mine, sum.is_double, sum.divisor, result);
  }
  std::fesetenv(&previous);
  spare_buffers_.push_back(std::move(round.inbox));
  if (!sum.gather) return;

  for (int step = 1; step < size_; ++step) {
    const int peer = (rank_ + step) % size_;
    receive_bytes(round.slices[peer], round.wire_bytes_of(peer), peer, kGatherTag, comm_,
                  round.requests);
    send_bytes(result, mine, peer, kGatherTag, comm_, round.requests);
  }
}

void SumQueue::complete(Round& round) {
  HostSum& sum = *round.sum;
  if (sum.compress) {
    for (int rank = 0; rank < size_; ++rank) {
      if (!sum.gather && rank != rank_) continue;
      from_bfloat16(reinterpret_cast<uint16_t*>(round.slices[rank]),
                    round.bytes_of(rank) / sizeof(float),
                    reinterpret_cast<float*>(sum.parts[0] + round.offset_of(rank)));
    }
    spare_buffers_.push_back(std::move(round.compressed));
  }
  --sum.rounds_left;
}

}  // namespace lockstep
