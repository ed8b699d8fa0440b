#include "comm/mpi/world.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "comm/launch.h"
#include "core/host.h"
#include "core/text.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

constexpr auto kShortestSleep = 250us;

// One test of a request may take only one fragment from a socket, and a sleep lets many arrive. MPI
// does not say when it has moved bytes, but a pass that has is far longer than one that has not.
bool drain(SumQueue& sums) {
  constexpr auto kIdlePass = 20us;
  constexpr int kMostPasses = 64;
  bool moved = false;
  for (int pass = 0, idle = 0; pass < kMostPasses && idle < 2 && !sums.empty(); ++pass) {
    const auto began = std::chrono::steady_clock::now();
    moved = sums.advance() || moved;
    idle = std::chrono::steady_clock::now() - began < kIdlePass ? idle + 1 : 0;
  }
  return moved;
}

// The ranks all-gather this once, as MPI starts.
struct ProcessInfo {
  std::array<char, 256> host{};
  std::array<char, 96> process_space{};
  int process = 0;
  cpu_set_t cores{};
};

// Two processes get the same text only if they share a PID namespace. It is empty if unknown.
std::string process_space() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const auto space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : boot + space.string();
}

ProcessInfo describe_this_process() {
  ProcessInfo self;
  host_name().copy(self.host.data(), self.host.size() - 1);
  process_space().copy(self.process_space.data(), self.process_space.size() - 1);
  self.process = ::getpid();
  self.cores = allowed_cores();
  return self;
}

// Sets only those of Open MPI's variables that the user has not set.
void choose_mpi_defaults() {
  ::setenv("OMPI_MCA_opal_signal", "", 0);  // Open MPI then prints no stack traces.
  if (!find_launcher().one_host) return;
  // Probing for fabrics takes a second.
  ::setenv("OMPI_MCA_pml", "ob1", 0);
  ::setenv("OMPI_MCA_btl", "^ofi,openib,tcp,uct,usnic", 0);
}

bool mpi_has(int (*ask)(int*)) {
  int answer = 0;
  ask(&answer);
  return answer != 0;
}

MPI_Comm duplicate_world() {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &copy));
  return copy;
}

}  // namespace

World::World(Watchdog& watchdog) : watchdog_(watchdog) {
  const Watchdog::Waiting waiting(watchdog_);
  choose_mpi_defaults();
  if (mpi_has(MPI_Finalized)) fail("MPI has ended in this process, after a failure; start another");
  int provided = 0;
  check_mpi(mpi_has(MPI_Initialized)
                ? MPI_Query_thread(&provided)
                : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
  if (provided < MPI_THREAD_SERIALIZED) {
    fail("{} lets only one thread call it; use an MPI with MPI_THREAD_SERIALIZED", mpi_version());
  }
  check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank_));
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size_));
  control_ = duplicate_world();
  alarms_ = duplicate_world();
  std::vector<Member> members = gather_members();
  // A network needs more rounds in flight to stay busy.
  data_ = duplicate_world();
  sums_.emplace(data_, local_size_ == size_ ? 8 : 16);
  slots_.resize(size_);
  watchdog_.join(rank_, std::move(members), [this](const std::string& bytes) {
    const std::scoped_lock lock(outbox_mutex_);
    outbox_.push_back(bytes);
    has_work_ = true;
    wake_.notify_one();
  });
  if (size_ > 1) background_ = std::thread([this] { work_in_background(); });
}

std::vector<Member> World::gather_members() {
  MPI_Comm local = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(control_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &local));
  check_mpi(MPI_Comm_rank(local, &local_rank_));
  check_mpi(MPI_Comm_size(local, &local_size_));
  check_mpi(MPI_Comm_free(&local));

  const ProcessInfo self = describe_this_process();
  std::vector<ProcessInfo> all(size_);
  check_mpi(
      MPI_Allgather(&self, sizeof self, MPI_BYTE, all.data(), sizeof self, MPI_BYTE, control_));
  std::vector<Member> members;
  cpu_set_t cores = self.cores;
  for (ProcessInfo& other : all) {
    const bool visible = self.process_space[0] != 0 && other.process_space == self.process_space;
    members.push_back({other.host.data(), visible ? other.process : 0});
    if (other.host == self.host) CPU_OR(&cores, &cores, &other.cores);
  }
  oversubscribed_ = std::ranges::count(all, self.host, &ProcessInfo::host) > CPU_COUNT(&cores);
  return members;
}

// Spins while an answer is likely to come soon, and then sleeps for a small fraction of the time
// waited so far, which bounds both the core time burnt and the delay added.
template <class Done>
void World::wait_until(Done done) {
  using Clock = std::chrono::steady_clock;
  const Watchdog::Waiting waiting(watchdog_);
  const Clock::duration spin = oversubscribed_ ? 100us : 5ms;
  const auto began = Clock::now();
  for (auto moved = began;;) {
    watchdog_.check();
    {
      const std::scoped_lock lock(mpi_);
      if (sums_->advance()) moved = Clock::now();
      if (done()) break;
    }
    if (const auto idle = Clock::now() - moved; idle < spin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(
          std::min<Clock::duration>(idle / (oversubscribed_ ? 16 : 128), 2ms));
    }
  }
  seconds_waiting_ += std::chrono::duration<double>(Clock::now() - began).count();
}

template <class Post>
void World::run_control(Post post) {
  {
    const std::scoped_lock lock(mpi_);
    check_mpi(post(&control_requests_.emplace_back()));
  }
  wait_until([&] { return all_complete(control_requests_); });
}

std::vector<std::string> World::exchange(Collective kind, std::string_view bytes) {
  watchdog_.check();
  ControlSlot& mine = slots_[rank_];
  mine.length = bytes.size();
  mine.kind = kind;
  bytes.copy(mine.text.data(), mine.text.size());
  run_control([&](MPI_Request* request) {
    return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, slots_.data(), sizeof(ControlSlot),
                          MPI_BYTE, control_, request);
  });

  std::vector<std::string> all(size_);
  bool complete = true;
  for (int other = 0; other < size_; ++other) {
    const ControlSlot& slot = slots_[other];
    if (slot.kind != slots_[0].kind) {
      constexpr const char* kNames[] = {"an all-gather", "a broadcast", "a barrier", "the end"};
      fail("the ranks are out of step: rank 0 has reached {}, and rank {} {}",
           kNames[static_cast<size_t>(slots_[0].kind)], other,
           kNames[static_cast<size_t>(slot.kind)]);
    }
    complete = complete && slot.length <= slot.text.size();
    if (complete) all[other].assign(slot.text.data(), slot.length);
  }
  if (!complete) exchange_long(kind, bytes, all);
  return all;
}

void World::exchange_long(Collective kind, std::string_view bytes, std::vector<std::string>& all) {
  long_counts_.clear();
  long_offsets_.clear();
  uint64_t total = 0;
  for (const ControlSlot& slot : slots_) {
    long_offsets_.push_back(static_cast<int>(total));
    long_counts_.push_back(static_cast<int>(slot.length));
    total += slot.length;
  }
  if (total > INT_MAX) {
    fail("the ranks cannot exchange {} at once; the limit is 2 GiB",
         format_bytes(static_cast<double>(total)));
  }
  long_bytes_.resize(total);
  bytes.copy(long_bytes_.data() + long_offsets_[rank_], bytes.size());
  run_control([&](MPI_Request* request) {
    return kind == Collective::kBroadcast
               ? MPI_Ibcast(long_bytes_.data(), long_counts_[0], MPI_BYTE, 0, control_, request)
               : MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, long_bytes_.data(),
                                 long_counts_.data(), long_offsets_.data(), MPI_BYTE, control_,
                                 request);
  });
  for (int other = 0; other < size_; ++other) {
    all[other] = long_bytes_.substr(long_offsets_[other], long_counts_[other]);
  }
  std::string().swap(long_bytes_);
}

void World::transfer(const std::vector<Transfer>& transfers, std::shared_ptr<void> owner) {
  watchdog_.check();
  in_transfer_ = std::move(owner);
  {
    const std::scoped_lock lock(mpi_);
    for (const auto& [data, bytes, peer, outgoing] : transfers) {
      if (outgoing) {
        send_bytes(data, bytes, peer, 0, control_, control_requests_);
      } else {
        receive_bytes(data, bytes, peer, 0, control_, control_requests_);
      }
    }
  }
  wait_until([&] { return all_complete(control_requests_); });
  in_transfer_.reset();
}

void World::start(const std::shared_ptr<HostSum>& sum) {
  watchdog_.check();
  {
    const std::scoped_lock lock(mpi_);
    sums_->push(sum);
    sums_->advance();
  }
  if (local_size_ == size_) return;
  const std::scoped_lock lock(outbox_mutex_);
  has_work_ = true;
  wake_.notify_one();
}

// A network moves data only while MPI is polled. Within a host the ranks' own cores do the moving,
// so there frequent polling would take from the computation all that it saved. Each poll
// interrupts the computation, so they come about as often as the network has something new.
void World::work_in_background() {
  try {
    auto between_polls = kShortestSleep;
    for (auto interval = 0us;;) {
      std::vector<std::string> outgoing;
      {
        std::unique_lock lock(outbox_mutex_);
        wake_.wait_for(lock, interval, [&] { return has_work_ || stopping_; });
        if (stopping_ && outbox_.empty()) return;
        has_work_ = false;
        outgoing.swap(outbox_);
      }
      if (watchdog_.leaving()) return;
      const std::scoped_lock lock(mpi_);
      exchange_alarms(std::move(outgoing));
      const bool moved = drain(*sums_);
      interval = sent_alarms_.empty() ? 20ms : 2ms;
      if (local_size_ == size_ || sums_->empty()) continue;
      between_polls =
          std::clamp(moved ? between_polls / 2 : between_polls * 2, kShortestSleep, 2000us);
      interval = between_polls;
    }
  } catch (const std::exception& error) {
    watchdog_.fail(error);
  }
}

void World::exchange_alarms(std::vector<std::string> outgoing) {
  for (std::string& bytes : outgoing) {
    SentAlarm& alarm = sent_alarms_.emplace_back(SentAlarm{.bytes = std::move(bytes)});
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      // A peer that cannot be reached must not keep the alarm from the rest.
      MPI_Isend(alarm.bytes.data(), static_cast<int>(alarm.bytes.size()), MPI_BYTE, peer, 0,
                alarms_, &alarm.requests.emplace_back(MPI_REQUEST_NULL));
    }
  }
  while (true) {
    if (alarm_request_ == MPI_REQUEST_NULL) {
      check_mpi(MPI_Irecv(alarm_inbox_.data(), kAlarmBytes, MPI_BYTE, MPI_ANY_SOURCE, 0, alarms_,
                          &alarm_request_));
    }
    int arrived = 0;
    MPI_Status status;
    check_mpi(MPI_Test(&alarm_request_, &arrived, &status));
    if (arrived == 0) return;
    int length = 0;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &length));
    watchdog_.receive(status.MPI_SOURCE, alarm_inbox_.substr(0, length));
  }
}

void World::stop_background() {
  if (!background_.joinable()) return;
  {
    const std::scoped_lock lock(outbox_mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  background_.join();
}

void World::close(bool keep_mpi) {
  stop_background();
  if (alarm_request_ != MPI_REQUEST_NULL) {
    MPI_Cancel(&alarm_request_);
    MPI_Request_free(&alarm_request_);
  }
  if (!keep_mpi) return end_mpi();
  for (MPI_Comm* own : {&control_, &alarms_, &data_}) MPI_Comm_free(own);
}

void end_mpi() {
  if (mpi_has(MPI_Initialized) && !mpi_has(MPI_Finalized)) MPI_Finalize();
}

void World::wait(const HostSum& sum) {
  wait_until([&] { return sum.rounds_left == 0; });
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length));
  return {text.data(), std::strcspn(text.data(), ",\n")};
}

}  // namespace lockstep
