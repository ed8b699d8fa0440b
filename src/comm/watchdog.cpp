#include "comm/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <tuple>

#include "core/host.h"
#include "core/log.h"
#include "core/status_lines.h"
#include "core/text.h"

namespace lockstep {
namespace {

// These times are in seconds.
constexpr double kQuietTick = 0.025;
constexpr double kAlarmedTick = 0.004;
constexpr double kLongestTick = 0.25;  // A longer gap means that the whole job was suspended.
constexpr double kBlockedAfter = 0.1;  // A younger wait may yet end, and lead to the same error.
constexpr double kStatusWait = 1;
constexpr double kStatusWaitIfBadInput = 2;   // The others may be about to find the same mistake.
constexpr double kStatusWaitIfDiverged = 30;  // All ranks diverge, but rank 0 may be saving.
constexpr double kTakeover = 1;               // How long a rank lets a lower one report first.
constexpr double kTakeoverOnDeath = 0.1;      // mpirun kills the survivors within half a second.
constexpr double kUnwinding = 2;
constexpr double kDelivery = 0.2;  // The time for a message to reach the others.
constexpr double kClosing = 30;

constexpr size_t kLongestMessage = 32000;

// It marks a diagnosis after which some rank will never unwind.
constexpr std::string_view kLostRank = "lost";

// It is process-wide because a signal handler can reach no other state.
std::atomic<bool> told_of_lost_rank = false;

void listen_for_lost_ranks() {
  struct sigaction action{};
  action.sa_handler = [](int /*number*/) { told_of_lost_rank = true; };
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGUSR2, &action, nullptr);
}

std::string comma_before(const std::string& text) {
  return text.empty() ? text : ", " + text;
}

}  // namespace

template <class State>
std::vector<int> Watchdog::ranks_with(State state) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(answers_); ++rank) {
    const std::tuple states(answers_[rank].status, answers_[rank].device);
    if (std::get<State>(states) == state) ranks.push_back(rank);
  }
  return ranks;
}

Watchdog::Watchdog()
    : members_{{host_name()}}, answers_(1), unwound_(1), thread_([this] { watch(); }) {
  if (is_supervised()) listen_for_lost_ranks();
}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Watchdog::join(int rank, std::vector<Member> members, Send send) {
  const std::scoped_lock lock(mutex_);
  rank_ = rank;
  members_ = std::move(members);
  send_ = std::move(send);
  answers_.assign(members_.size(), {});
  unwound_.assign(members_.size(), false);
}

void Watchdog::set_activity(std::string activity) {
  const std::scoped_lock lock(mutex_);
  activity_ = std::move(activity);
}

void Watchdog::check() {
  if (!failing_) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return diagnosis_.has_value(); });
  throw JobEnded();
}

std::optional<ExitCode> Watchdog::failure() {
  const std::scoped_lock lock(mutex_);
  return diagnosis_;
}

void Watchdog::fail(const std::exception& error) {
  const std::scoped_lock lock(mutex_);
  if (diagnosis_ || answers_[rank_].status == Status::kFailed) return;
  announce({Status::kFailed, exit_code_of(error), activity_, message_of(error)});
}

ExitCode Watchdog::await_others() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return diagnosis_.has_value(); });
  announce({.status = Status::kUnwound});
  changed_.wait(lock, [&] { return std::ranges::count(unwound_, false) == 0; });
  return *diagnosis_;
}

void Watchdog::close(ExitCode code) {
  const std::scoped_lock lock(mutex_);
  send_ = nullptr;
  closed_ = true;
  diagnosis_ = code;
  exit_at_ = now_ + kClosing;
}

// An alarm holds the status, code, device state and activity, then a zero byte and the message.
void Watchdog::announce(const Answer& answer) {
  record(rank_, answer);
  if (!send_) return;
  std::string bytes = {static_cast<char>(answer.status), static_cast<char>(answer.code),
                       static_cast<char>(answer.device)};
  bytes += answer.activity.substr(0, 200) + '\0' + answer.message.substr(0, kLongestMessage);
  send_(bytes);
}

void Watchdog::receive(int from, const std::string& bytes) {
  const std::scoped_lock lock(mutex_);
  const size_t gap = bytes.find('\0', 3);
  record(from,
         {static_cast<Status>(bytes[0]), static_cast<ExitCode>(bytes[1]), bytes.substr(3, gap - 3),
          bytes.substr(gap + 1), static_cast<DeviceState>(bytes[2])});
}

void Watchdog::record(int rank, const Answer& answer) {
  if (!alarm_began_) alarm_began_ = now_;
  if (answer.status == Status::kUnwound) {
    unwound_[rank] = true;
  } else if (answer.status != Status::kDiagnosis) {
    answers_[rank] = answer;
  } else if (!diagnosis_) {
    diagnosis_ = answer.code;
    diagnosed_at_ = now_;
    has_lost_rank_ = answer.message == kLostRank;
    const double grace = answer.code == ExitCode::kFailed ? grace_.load() : 0;
    if (grace > 0) tell_supervisor("saving", fmt::format("{:.0f}", grace));
    exit_at_ = now_ + kUnwinding + grace;
    failing_ = true;
  }
  changed_.notify_all();
}

void Watchdog::watch() {
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  std::unique_lock lock(mutex_);
  for (auto last = Clock::now(); !stopping_;) {
    changed_.wait_for(lock, Seconds(alarm_began_ ? kAlarmedTick : kQuietTick));
    const auto time = Clock::now();
    now_ += std::min(Seconds(time - last).count(), kLongestTick);
    last = time;
    find_dead();
    if (!diagnosis_) {
      detect_failure();
      if (my_turn_to_report()) report();
    } else if (!closed_ && answers_[rank_].status == Status::kSilent) {
      announce({.status = Status::kBusy});  // The others then wait for this rank to unwind.
    } else if (must_exit()) {
      leaving_ = true;
      tell_supervisor("ended", std::to_string(static_cast<int>(*diagnosis_)));
      std::this_thread::sleep_for(Seconds(kDelivery));
      ::_exit(static_cast<int>(*diagnosis_));
    }
  }
}

bool Watchdog::must_exit() const {
  if (closed_) return now_ >= exit_at_;
  if (std::ranges::count(unwound_, false) == 0) return false;  // MPI can end in good order.
  if (now_ >= exit_at_) return true;
  if (!has_lost_rank_) return false;
  // Dead ranks, and those that caused a timeout, will not unwind, so they are not waited for.
  const Status awaited = ranks_with(Status::kTimedOut).empty() ? Status::kBusy : Status::kWaiting;
  bool knows_all = true;
  for (int rank = 0; rank < std::ssize(answers_); ++rank) {
    if (unwound_[rank] || std::ranges::count(dead_, rank) > 0) continue;
    if (answers_[rank].status >= awaited) return false;
    knows_all = false;
  }
  return knows_all || now_ >= diagnosed_at_ + kDelivery;
}

void Watchdog::find_dead() {
  dead_.clear();
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    const int process = members_[rank].process;
    if (process != 0 && ::kill(process, 0) != 0 && errno == ESRCH) dead_.push_back(rank);
  }
}

void Watchdog::detect_failure() {
  if ((!dead_.empty() || told_of_lost_rank) && !death_seen_) death_seen_ = now_;

  const uint64_t begun = waits_begun_;
  if (waits_open_ == 0 || begun != seen_waits_begun_) wait_began_ = now_;
  seen_waits_begun_ = begun;
  const double waited = now_ - wait_began_;
  const double stalled = seconds_without_device_progress();
  // A healthy GPU may be some way behind its host, but not by half of the timeout.
  const DeviceState device = stalled <= timeout_ / 2 ? DeviceState::kAdvancing
                             : in_collective_        ? DeviceState::kInCollective
                                                     : DeviceState::kHung;

  const Status mine = answers_[rank_].status;
  if (mine == Status::kSilent && std::max(waited, stalled) > timeout_) {
    failing_ = true;
    announce({.status = Status::kTimedOut, .activity = activity_, .device = device});
  } else if (alarm_began_ && mine < Status::kTimedOut) {
    const bool blocked = waited > kBlockedAfter || device != DeviceState::kAdvancing;
    const Status status = blocked ? Status::kWaiting : Status::kBusy;
    // After a timeout the first answer stands: a rank that arrives only now is still the cause.
    const bool stands = mine != Status::kSilent && ranks_with(Status::kFailed).empty();
    if (status != mine && !stands)
      announce({.status = status, .activity = activity_, .device = device});
  }
}

double Watchdog::seconds_without_device_progress() {
  const uint64_t advances = device_advances_;
  if (!device_watched_ || advances != seen_device_advances_) device_advanced_at_ = now_;
  seen_device_advances_ = advances;
  return now_ - device_advanced_at_;
}

bool Watchdog::my_turn_to_report() const {
  if (death_seen_) {
    // Even the lowest rank waits a tick, in case the launcher is killing every rank.
    const auto lower = std::count_if(members_.begin(), members_.begin() + rank_,
                                     [](const Member& member) { return member.process != 0; }) -
                       std::ranges::count_if(dead_, [&](int rank) { return rank < rank_; });
    return now_ - *death_seen_ >= kQuietTick + kTakeoverOnDeath * static_cast<double>(lower);
  }
  if (!alarm_began_) return false;
  if (rank_ == 0 && ranks_with(Status::kSilent).empty() && ranks_with(Status::kBusy).empty()) {
    return true;
  }
  const auto lower = std::count_if(answers_.begin(), answers_.begin() + rank_,
                                   [](const Answer& it) { return it.status != Status::kSilent; });
  const auto any = [&](ExitCode code) {
    return std::ranges::count(answers_, code, &Answer::code) > 0;
  };
  const double status_wait = any(ExitCode::kDiverged)   ? kStatusWaitIfDiverged
                             : any(ExitCode::kBadInput) ? kStatusWaitIfBadInput
                                                        : kStatusWait;
  return now_ - *alarm_began_ >= status_wait + kTakeover * static_cast<double>(lower);
}

void Watchdog::report() {
  ExitCode code = ExitCode::kFailed;
  std::string text;
  if (const std::vector<int> failed = ranks_with(Status::kFailed); !failed.empty()) {
    code = answers_[failed[0]].code;
    text = describe_failure(failed[0]);
  } else if (!dead_.empty()) {
    text = fmt::format("{}{}: the process died; it crashed, or was killed, perhaps for its memory",
                       name_ranks(dead_), comma_before(activity_));
  } else if (death_seen_) {
    text = fmt::format("a rank on another host is lost{}", comma_before(activity_));
  } else {
    text = describe_stall();
  }
  log::write(log::Level::kError, text);
  if (code == ExitCode::kFailed) {
    for (const int rank : suspects()) tell_supervisor("suspect", members_[rank].host);
  }
  const bool is_lost = death_seen_ || !ranks_with(Status::kTimedOut).empty();
  announce({.status = Status::kDiagnosis,
            .code = code,
            .message = std::string(is_lost ? kLostRank : "")});
}

// These are the ranks that the diagnosis names, unless it names all.
std::vector<int> Watchdog::suspects() const {
  if (death_seen_) return dead_;
  for (const std::vector<int>& ranks :
       {ranks_with(Status::kFailed), ranks_with(Status::kSilent), ranks_with(DeviceState::kHung),
        ranks_with(Status::kBusy)}) {
    if (!ranks.empty()) return ranks.size() < members_.size() ? ranks : std::vector<int>();
  }
  return {};
}

std::string Watchdog::describe_failure(int rank) const {
  const Answer& first = answers_[rank];
  const bool everyone = std::ranges::all_of(answers_, [&](const Answer& answer) {
    return answer.status == Status::kFailed &&
           answer.message.compare(0, kLongestMessage, first.message, 0, kLongestMessage) == 0;
  });
  if (everyone && first.code != ExitCode::kFailed) return first.message;
  return fmt::format("{}{}: {}",
                     everyone && answers_.size() > 1 ? "every rank" : name_ranks({rank}),
                     comma_before(first.activity), first.message);
}

std::string Watchdog::describe_stall() const {
  const std::string limit = format_duration(timeout_);
  if (!send_) {
    return fmt::format("on {}, MPI did not start within {}; check that all hosts reach each other",
                       members_[0].host, limit);
  }
  const std::vector<int> waiters = ranks_with(Status::kTimedOut);
  const std::string activity = waiters.empty() ? activity_ : answers_[waiters[0]].activity;
  if (const std::vector<int> silent = ranks_with(Status::kSilent); !silent.empty()) {
    return fmt::format(
        "{}{}: no answer within the timeout of {}; the process is stopped or dead, or its link is "
        "down",
        name_ranks(silent), comma_before(activity), limit);
  }
  if (const std::vector<int> hung = ranks_with(DeviceState::kHung); !hung.empty()) {
    return fmt::format(
        "{}{}: its GPU hangs, having finished no work in {}; look for Xid errors in that host's "
        "kernel log",
        name_ranks(hung), comma_before(answers_[hung[0]].activity), limit);
  }
  if (const std::vector<int> busy = ranks_with(Status::kBusy); !busy.empty()) {
    return fmt::format(
        "{}{}: still busy after the others had waited for {}; unless it hangs, raise run.timeout",
        name_ranks(busy), comma_before(answers_[busy[0]].activity), limit);
  }
  if (const std::vector<int> inside = ranks_with(DeviceState::kInCollective); !inside.empty()) {
    return fmt::format(
        "{}{}: an NCCL collective has not ended in {}, though no rank is late; a link between the "
        "GPUs is down or hangs, and NCCL_DEBUG=INFO lists the links",
        name_ranks(inside), comma_before(activity), limit);
  }
  return fmt::format(
      "every rank{}: all have waited for each other for {}; if the network is that slow, raise "
      "run.timeout",
      comma_before(activity), limit);
}

std::string Watchdog::name_ranks(const std::vector<int>& ranks) const {
  constexpr size_t kMostNamed = 4;
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), kMostNamed); ++i) {
    text += fmt::format("{}rank {} on {}", i > 0 ? " and " : "", ranks[i], members_[ranks[i]].host);
  }
  if (ranks.size() > kMostNamed) text += fmt::format(" and {} more", ranks.size() - kMostNamed);
  return text;
}

}  // namespace lockstep
