#pragma once

#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "comm/mpi/sum_queue.h"
#include "comm/watchdog.h"

namespace lockstep {

/// Which collective a rank is in. All use one exchange, so ranks that are out of step find out.
enum class Collective : uint8_t { kAllGather, kBroadcast, kBarrier, kFinish };

/// One send or receive of less than 2 GiB between this rank and another.
struct Transfer {
  std::byte* data = nullptr;
  size_t bytes = 0;
  int peer = 0;
  bool outgoing = false;
};

/// Owns MPI for the length of a job. Every MPI call is non-blocking and made under one lock, by a
/// waiting thread or by a background one, which carries the watchdog's messages and keeps
/// all-reduces moving while the rank computes.
class World {
 public:
  /// Collective. Joins `watchdog` to the other ranks', and must not outlive it.
  explicit World(Watchdog& watchdog);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World() { stop_background(); }

  int rank() const { return rank_; }
  int size() const { return size_; }
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }
  double seconds_waiting() const { return seconds_waiting_; }

  /// Collective. Returns every rank's bytes, by rank. In a broadcast only rank 0 may give any.
  std::vector<std::string> exchange(Collective kind, std::string_view bytes);

  /// Makes the transfers, and waits for them. The two ranks of a pair list theirs in the same
  /// order. `owner` keeps the memory alive for as long as MPI may touch it.
  void transfer(const std::vector<Transfer>& transfers, std::shared_ptr<void> owner);

  /// Collective. Starts an all-reduce, and returns at once.
  void start(const std::shared_ptr<HostSum>& sum);
  void wait(const HostSum& sum);

  /// Collective. Ends MPI, which abandons what a failure left unfinished, unless `keep_mpi`.
  void close(bool keep_mpi);

 private:
  static constexpr size_t kAlarmBytes = size_t{1} << 15;

  // Each rank gives one slot to the first round of a control collective. Most need no second round.
  struct ControlSlot {
    uint64_t length = 0;
    Collective kind{};
    std::array<char, 503> text{};
  };
  struct SentAlarm {
    std::string bytes;
    std::vector<MPI_Request> requests;
  };

  std::vector<Member> gather_members();
  template <class Done>
  void wait_until(Done done);
  template <class Post>
  void run_control(Post post);
  void exchange_long(Collective kind, std::string_view bytes, std::vector<std::string>& all);
  void work_in_background();
  void exchange_alarms(std::vector<std::string> outgoing);
  void stop_background();

  Watchdog& watchdog_;
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
  int local_size_ = 1;
  std::atomic<double> seconds_waiting_ = 0;
  bool oversubscribed_ = false;  // Whether this host has more ranks than cores for them.

  // This lock is held around every MPI call. Buffers are members, since a failure abandons a wait.
  std::mutex mpi_;
  MPI_Comm control_ = MPI_COMM_NULL;
  MPI_Comm alarms_ = MPI_COMM_NULL;
  MPI_Comm data_ = MPI_COMM_NULL;
  std::optional<SumQueue> sums_;
  std::vector<ControlSlot> slots_;
  std::string long_bytes_;
  std::vector<int> long_counts_;
  std::vector<int> long_offsets_;
  std::shared_ptr<void> in_transfer_;
  std::vector<MPI_Request> control_requests_;
  std::string alarm_inbox_ = std::string(kAlarmBytes, '\0');
  MPI_Request alarm_request_ = MPI_REQUEST_NULL;
  std::list<SentAlarm> sent_alarms_;

  std::mutex outbox_mutex_;
  std::condition_variable wake_;
  std::vector<std::string> outbox_;
  bool has_work_ = false;
  bool stopping_ = false;
  std::thread background_;
};

}  // namespace lockstep
