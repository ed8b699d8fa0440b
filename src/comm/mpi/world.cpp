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
#include <list>

#include "comm/launcher.h"
#include "comm/mpi/requests.h"
#include "comm/mpi/sum_queue.h"
#include "core/host.h"
#include "core/text.h"

namespace lockstep {

// What each rank gives to the first round of every control collective. Most need no second.
struct ControlSlot {
  uint64_t length = 0;
  Collective kind{};
  std::array<char, 503> text{};
};

namespace {

using namespace std::chrono_literals;

constexpr size_t kAlarmBytes = size_t{1} << 15;
constexpr auto kShortestNap = 250us;

// One test of a request may take only one fragment from a socket, and a nap lets many arrive. MPI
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

// What ranks tell each other once.
struct Introduction {
  std::array<char, 256> host{};
  std::array<char, 96> process_space{};
  int process = 0;
  cpu_set_t cores{};
};

// Equal for two processes only if a process id means the same to both; empty if unknown.
std::string process_space() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const auto space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : boot + space.string();
}

Introduction introduce_self() {
  Introduction self;
  host_name().copy(self.host.data(), self.host.size() - 1);
  process_space().copy(self.process_space.data(), self.process_space.size() - 1);
  self.process = ::getpid();
  self.cores = allowed_cores();
  return self;
}

// The user's own settings win.
void choose_mpi_defaults() {
  ::setenv("OMPI_MCA_opal_signal", "", 0);  // No stack traces.
  if (!find_launcher().one_host) return;
  // Probing for fabrics takes a second.
  ::setenv("OMPI_MCA_pml", "ob1", 0);
  ::setenv("OMPI_MCA_btl", "^ofi,openib,tcp,uct,usnic", 0);
}

MPI_Comm duplicate_world() {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &copy));
  return copy;
}

}  // namespace

class World::Implementation {
 public:
  explicit Implementation(Watchdog& watchdog);
  ~Implementation() { stop_background(); }

  std::vector<std::string> exchange(Collective kind, std::string_view bytes);
  void transfer(const std::vector<Transfer>& transfers, std::shared_ptr<void> owner);
  void start(const std::shared_ptr<HostSum>& sum);
  template <class Done>
  void wait_until(Done done);
  void close();

  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  std::atomic<double> seconds_waiting = 0;

 private:
  struct Letter {
    std::string bytes;
    std::vector<MPI_Request> requests;
  };

  std::vector<Member> meet_the_others();
  template <class Post>
  void run_control(Post post);
  void exchange_long(Collective kind, std::string_view bytes, std::vector<std::string>& all);
  void work_in_background();
  void carry_alarms(std::vector<std::string> outgoing);
  void stop_background();

  Watchdog& watchdog_;
  bool crowded_ = false;  // More ranks on this host than cores for them.

  // Held around every MPI call. Buffers are members, since a failure abandons a wait half way.
  std::mutex mpi_;
  MPI_Comm control_ = MPI_COMM_NULL;
  MPI_Comm alarms_ = MPI_COMM_NULL;
  std::optional<SumQueue> sums_;
  std::vector<ControlSlot> slots_;
  std::string long_bytes_;
  std::vector<int> long_counts_;
  std::vector<int> long_offsets_;
  std::shared_ptr<void> in_transfer_;
  std::vector<MPI_Request> control_requests_;
  std::string alarm_inbox_ = std::string(kAlarmBytes, '\0');
  MPI_Request alarm_request_ = MPI_REQUEST_NULL;
  std::list<Letter> letters_;

  std::mutex mail_;
  std::condition_variable wake_;
  std::vector<std::string> outbox_;
  bool hurry_ = false;
  bool stopping_ = false;
  std::thread background_;
};

World::Implementation::Implementation(Watchdog& watchdog) : watchdog_(watchdog) {
  const Watchdog::Waiting waiting(watchdog_);
  choose_mpi_defaults();
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
  if (provided < MPI_THREAD_SERIALIZED) {
    fail("{} lets only one thread call it; use an MPI with MPI_THREAD_SERIALIZED", mpi_version());
  }
  check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size));
  control_ = duplicate_world();
  alarms_ = duplicate_world();
  std::vector<Member> members = meet_the_others();
  // A network needs more rounds in flight to stay busy.
  sums_.emplace(duplicate_world(), local_size == size ? 8 : 16);
  slots_.resize(size);
  watchdog_.join(rank, std::move(members), [this](const std::string& bytes) {
    const std::scoped_lock lock(mail_);
    outbox_.push_back(bytes);
    hurry_ = true;
    wake_.notify_one();
  });
  if (size > 1) background_ = std::thread([this] { work_in_background(); });
}

std::vector<Member> World::Implementation::meet_the_others() {
  MPI_Comm local = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(control_, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &local));
  check_mpi(MPI_Comm_rank(local, &local_rank));
  check_mpi(MPI_Comm_size(local, &local_size));
  check_mpi(MPI_Comm_free(&local));

  const Introduction self = introduce_self();
  std::vector<Introduction> all(size);
  check_mpi(
      MPI_Allgather(&self, sizeof self, MPI_BYTE, all.data(), sizeof self, MPI_BYTE, control_));
  std::vector<Member> members;
  cpu_set_t cores = self.cores;
  for (Introduction& other : all) {
    const bool visible = self.process_space[0] != 0 && other.process_space == self.process_space;
    members.push_back({other.host.data(), visible ? other.process : 0});
    if (other.host == self.host) CPU_OR(&cores, &cores, &other.cores);
  }
  crowded_ = std::ranges::count(all, self.host, &Introduction::host) > CPU_COUNT(&cores);
  return members;
}

// Spins while an answer is likely to come soon, and then naps for a small share of the time waited
// so far, which bounds both the core time burnt and the delay added.
template <class Done>
void World::Implementation::wait_until(Done done) {
  using Clock = std::chrono::steady_clock;
  const Watchdog::Waiting waiting(watchdog_);
  const Clock::duration spin = crowded_ ? 100us : 5ms;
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
      std::this_thread::sleep_for(std::min<Clock::duration>(idle / (crowded_ ? 16 : 128), 2ms));
    }
  }
  seconds_waiting += std::chrono::duration<double>(Clock::now() - began).count();
}

template <class Post>
void World::Implementation::run_control(Post post) {
  {
    const std::scoped_lock lock(mpi_);
    check_mpi(post(&control_requests_.emplace_back()));
  }
  wait_until([&] { return all_complete(control_requests_); });
}

std::vector<std::string> World::Implementation::exchange(Collective kind, std::string_view bytes) {
  watchdog_.check();
  ControlSlot& mine = slots_[rank];
  mine.length = bytes.size();
  mine.kind = kind;
  bytes.copy(mine.text.data(), mine.text.size());
  run_control([&](MPI_Request* request) {
    return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, slots_.data(), sizeof(ControlSlot),
                          MPI_BYTE, control_, request);
  });

  std::vector<std::string> all(size);
  bool complete = true;
  for (int other = 0; other < size; ++other) {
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

void World::Implementation::exchange_long(Collective kind, std::string_view bytes,
                                          std::vector<std::string>& all) {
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
  bytes.copy(long_bytes_.data() + long_offsets_[rank], bytes.size());
  run_control([&](MPI_Request* request) {
    return kind == Collective::kBroadcast
               ? MPI_Ibcast(long_bytes_.data(), long_counts_[0], MPI_BYTE, 0, control_, request)
               : MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, long_bytes_.data(),
                                 long_counts_.data(), long_offsets_.data(), MPI_BYTE, control_,
                                 request);
  });
  for (int other = 0; other < size; ++other) {
    all[other] = long_bytes_.substr(long_offsets_[other], long_counts_[other]);
  }
  std::string().swap(long_bytes_);
}

void World::Implementation::transfer(const std::vector<Transfer>& transfers,
                                     std::shared_ptr<void> owner) {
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

void World::Implementation::start(const std::shared_ptr<HostSum>& sum) {
  watchdog_.check();
  {
    const std::scoped_lock lock(mpi_);
    sums_->push(sum);
    sums_->advance();
  }
  if (local_size == size) return;
  const std::scoped_lock lock(mail_);
  hurry_ = true;
  wake_.notify_one();
}

// A network moves data only while MPI is polled. Within a host the ranks' own cores do the moving,
// so there frequent polling would take from the computation all that it saved. Each poll
// interrupts the computation, so they come about as often as the network has something new.
void World::Implementation::work_in_background() {
  try {
    auto between_polls = kShortestNap;
    for (auto nap = 0us;;) {
      std::vector<std::string> outgoing;
      {
        std::unique_lock lock(mail_);
        wake_.wait_for(lock, nap, [&] { return hurry_ || stopping_; });
        if (stopping_ && outbox_.empty()) return;
        hurry_ = false;
        outgoing.swap(outbox_);
      }
      if (watchdog_.leaving()) return;
      const std::scoped_lock lock(mpi_);
      carry_alarms(std::move(outgoing));
      const bool moved = drain(*sums_);
      nap = letters_.empty() ? 20ms : 2ms;
      if (local_size == size || sums_->empty()) continue;
      between_polls =
          std::clamp(moved ? between_polls / 2 : between_polls * 2, kShortestNap, 2000us);
      nap = between_polls;
    }
  } catch (const std::exception& error) {
    watchdog_.fail(error);
  }
}

void World::Implementation::carry_alarms(std::vector<std::string> outgoing) {
  for (std::string& bytes : outgoing) {
    Letter& letter = letters_.emplace_back(Letter{.bytes = std::move(bytes)});
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      // A peer that cannot be reached must not keep the news from the rest.
      MPI_Isend(letter.bytes.data(), static_cast<int>(letter.bytes.size()), MPI_BYTE, peer, 0,
                alarms_, &letter.requests.emplace_back(MPI_REQUEST_NULL));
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

void World::Implementation::stop_background() {
  if (!background_.joinable()) return;
  {
    const std::scoped_lock lock(mail_);
    stopping_ = true;
  }
  wake_.notify_one();
  background_.join();
}

void World::Implementation::close() {
  stop_background();
  if (alarm_request_ != MPI_REQUEST_NULL) {
    MPI_Cancel(&alarm_request_);
    MPI_Request_free(&alarm_request_);
  }
  MPI_Finalize();
}

World::World(Watchdog& watchdog) : implementation_(std::make_unique<Implementation>(watchdog)) {}

World::~World() = default;

int World::rank() const {
  return implementation_->rank;
}

int World::size() const {
  return implementation_->size;
}

int World::local_rank() const {
  return implementation_->local_rank;
}

int World::local_size() const {
  return implementation_->local_size;
}

double World::seconds_waiting() const {
  return implementation_->seconds_waiting;
}

std::vector<std::string> World::exchange(Collective kind, std::string_view bytes) {
  return implementation_->exchange(kind, bytes);
}

void World::transfer(const std::vector<Transfer>& transfers, std::shared_ptr<void> owner) {
  implementation_->transfer(transfers, std::move(owner));
}

void World::start(const std::shared_ptr<HostSum>& sum) {
  implementation_->start(sum);
}

void World::wait(const HostSum& sum) {
  implementation_->wait_until([&] { return sum.rounds_left == 0; });
}

void World::close() {
  implementation_->close();
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length));
  return {text.data(), std::strcspn(text.data(), ",\n")};
}

}  // namespace lockstep
