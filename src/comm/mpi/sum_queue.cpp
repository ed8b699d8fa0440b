#include "comm/mpi/sum_queue.h"

#include <algorithm>

#include "comm/mpi/requests.h"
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

void send_bytes(const std::byte* data, size_t bytes, int peer, int tag, MPI_Comm communicator,
                std::vector<MPI_Request>& requests) {
  if (bytes == 0) return;
  check_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, communicator,
                      &requests.emplace_back()));
}

void receive_bytes(std::byte* data, size_t bytes, int peer, int tag, MPI_Comm communicator,
                   std::vector<MPI_Request>& requests) {
  if (bytes == 0) return;
  check_mpi(MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, communicator,
                      &requests.emplace_back()));
}

}  // namespace

size_t SumQueue::Round::offset_of(int rank) const {
  return std::min(begin + rank * slice_bytes, sum->bytes);
}

SumQueue::SumQueue(MPI_Comm communicator, size_t window)
    : communicator_(communicator), window_(window) {
  check_mpi(MPI_Comm_rank(communicator, &rank_));
  check_mpi(MPI_Comm_size(communicator, &size_));
}

void SumQueue::push(const std::shared_ptr<HostSum>& sum) {
  if (sum->bytes == 0) return;
  std::fegetenv(&sum->arithmetic);
  const size_t longest = std::max(kInboxBytes / sum->plan.parts(), kShortestFullSlice);
  const size_t rounds = divide_up(sum->bytes, longest * size_);
  const size_t slice = divide_up(sum->bytes, rounds * size_ * kCacheLine) * kCacheLine;
  for (size_t begin = 0; begin < sum->bytes; begin += slice * size_) {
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
      --gathering_.front().sum->rounds_left;
      gathering_.pop_front();
    } else {
      return moved;
    }
  }
}

void SumQueue::scatter(Round& round) {
  const HostSum& sum = *round.sum;
  if (!spare_inboxes_.empty()) {
    round.inbox = std::move(spare_inboxes_.back());
    spare_inboxes_.pop_back();
  }
  const size_t mine = round.bytes_of(rank_);
  const size_t needed = (sum.plan.parts() - sum.parts.size()) * mine;
  if (round.inbox.size() < needed) round.inbox.resize(needed);

  std::byte* next = round.inbox.data();
  for (int peer = 0; peer < size_; ++peer) {
    for (int part = 0; part < sum.plan.parts_of(peer); ++part) {
      if (peer == rank_) {
        round.terms.push_back(sum.parts[part] + round.offset_of(rank_));
        continue;
      }
      round.terms.push_back(next);
      receive_bytes(next, mine, peer, kScatterTag, communicator_, round.requests);
      next += mine;
    }
  }
  // Each rank starts with its neighbour, so that they do not all send to the same one at once.
  for (int step = 1; step < size_; ++step) {
    const int peer = (rank_ + step) % size_;
    for (const std::byte* part : sum.parts) {
      send_bytes(part + round.offset_of(peer), round.bytes_of(peer), peer, kScatterTag,
                 communicator_, round.requests);
    }
  }
}

void SumQueue::add_and_gather(Round& round) {
  const HostSum& sum = *round.sum;
  std::byte* result = sum.parts[0];
  const size_t mine = round.bytes_of(rank_);
  std::fenv_t previous;
  std::fegetenv(&previous);
  std::fesetenv(&sum.arithmetic);
  sum_parts(sum.plan, round.terms, mine, sum.is_double, sum.divisor,
            result + round.offset_of(rank_));
  std::fesetenv(&previous);
  spare_inboxes_.push_back(std::move(round.inbox));

  for (int step = 1; step < size_; ++step) {
    const int peer = (rank_ + step) % size_;
    receive_bytes(result + round.offset_of(peer), round.bytes_of(peer), peer, kGatherTag,
                  communicator_, round.requests);
    send_bytes(result + round.offset_of(rank_), mine, peer, kGatherTag, communicator_,
               round.requests);
  }
}

}  // namespace lockstep
