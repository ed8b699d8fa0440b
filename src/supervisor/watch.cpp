#include "supervisor/watch.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

namespace lockstep::supervisor {
namespace {

// These times are in seconds.
constexpr double kTick = 0.1;
constexpr double kBusyTick = 0.01;
constexpr double kLongestTick = 1;
constexpr double kTimeToExplain = 1;  // For ranks that have nothing to save.
constexpr double kTimeToAnswer = 10;  // For survivors to say that they are saving.
constexpr double kTimeToLeave = 30;   // For ranks that end in good order, and for their launcher.

// A launcher that has lost a host may neither deliver signals nor exit, so it is pressed harder.
struct Dismissal {
  double after;
  int signal;
};
constexpr std::array<Dismissal, 8> kDismissals = {{{0, SIGUSR2},
                                                   {0.02, SIGUSR2},
                                                   {0.1, SIGUSR2},
                                                   {0.3, SIGUSR2},
                                                   {0.7, SIGUSR2},
                                                   {1.3, SIGUSR2},
                                                   {2, SIGTERM},
                                                   {3, SIGKILL}}};

}  // namespace

Watch::Watch(const Command& launch, const Signals& signals, HostPool& pool,
             LaunchCommands& commands, double host_timeout)
    : signals_(signals),
      pool_(pool),
      host_timeout_(host_timeout),
      launcher_(launch, Child::Capture::kErrors),
      probes_(commands) {}

Watch::Result Watch::run() {
  for (double last = steady_seconds(); !launcher_.status();) {
    const double tick = failed_at_ || dismissed_at_ ? kBusyTick : kTick;
    for (const auto& signal : signals_.wait(tick, launcher_.stream())) obey(signal.number);
    const double time = steady_seconds();
    now_ += std::min(time - std::exchange(last, time), kLongestTick);
    take(reader_.read(launcher_.read()));
    if (stop_at_ && now_ >= *stop_at_) {
      stop_at_.reset();
      launcher_.send(SIGUSR1);
    }
    if (dismissed_at_) {
      hasten();
    } else {
      check_silence();
      judge();
    }
    if (dismissals_ == std::ssize(kDismissals)) break;
  }
  for (std::string bytes; !(bytes = launcher_.read()).empty();) take(reader_.read(bytes));
  take(reader_.finish());
  // Slurm signals the ranks and us at once, and they may have been quicker.
  for (const auto& signal : signals_.wait(0)) obey(signal.number);

  const int status = launcher_.status().value_or(SIGKILL);
  if (!dismissed_at_ && WIFSIGNALED(status)) {
    testimony_.note_death("", result_.was_asked_to_stop
                                  ? "interrupted"
                                  : "the launcher was killed by " + signal_name(WTERMSIG(status)));
  }
  const int own_code = testimony_.has_failed() ? 1 : WEXITSTATUS(status);
  result_.code = testimony_.exit_code(dismissed_at_ ? code_if_dismissed_ : own_code);
  if (result_.code == 0 && !testimony_.bears_out_success()) {
    testimony_.note_death(
        "", result_.was_asked_to_stop ? "interrupted" : "the launcher ended before its ranks");
    result_.code = 1;
  }
  return result_;
}

void Watch::take(const MessageReader::Result& read) {
  using Kind = Message::Kind;
  write_error_stream(read.text);
  for (const Message& message : read.messages) {
    testimony_.add(message, asked_to_save_ || dismissed_at_);
    if (message.kind == Kind::kUp) last_heard_[message.text] = now_;
    if (message.kind == Kind::kSaving)
      saving_until_ = std::max(saving_until_, now_ + static_cast<double>(message.number) + 1);
    if (message.kind != Kind::kStep) continue;
    int64_t& furthest = result_.furthest[testimony_.run];
    furthest = std::max(furthest, message.number);
    const bool is_first = result_.first.try_emplace(testimony_.run, message.number).second;
    // A signal that came before the launcher had started the ranks has reached none of them.
    if (is_first && result_.was_asked_to_stop && !stop_at_) stop_at_ = now_;
  }
}

void Watch::obey(int signal) {
  result_.was_asked_to_stop = true;
  if (signal == SIGTERM) testimony_.is_cut_short = true;  // It may have reached the launcher too.
  if (signal == SIGINT && interrupts_++ > 0) return dismiss();
  // Launchers answer INT and TERM by killing the ranks, but pass USR1 on. Slurm's TERM reaches
  // mpirun too, and a signal just then would hasten its killing of the ranks.
  const bool is_slurms = signal == SIGTERM && !variable("SLURM_JOB_ID").empty();
  if (!stop_at_) stop_at_ = now_ + (is_slurms ? 1 : 0);
}

// A host's silence may also be the launcher's, so it is lost only if a probe fails too.
void Watch::check_silence() {
  if (pool_.hosts().empty() || host_timeout_ == 0 || !probes_.advance()) return;
  const auto is_silent = [&](const std::string& name) {
    const auto runs_there = [&](const auto& rank) {
      return rank.second.host == name && !rank.second.has_ended;
    };
    return now_ - last_heard_[name] > host_timeout_ / 2 && !testimony_.lost.contains(name) &&
           std::ranges::any_of(testimony_.ranks, runs_there);
  };
  for (const std::string& name : std::exchange(probed_, {})) {
    Host* host = pool_.find(name);
    if (is_silent(name) && (host == nullptr || host->state == Host::State::kLost)) {
      testimony_.note_lost_host(
          name, fmt::format("{} has not answered for {:.0f}s: the host or its link is down", name,
                            now_ - last_heard_[name]));
    } else {
      if (host != nullptr) host->state = Host::State::kUsable;
      last_heard_[name] = now_;
    }
  }
  for (const auto& [name, time] : last_heard_) {
    if (!is_silent(name)) continue;
    probed_.insert(name);
    const Host* known = pool_.find(name);
    for (Host& host : pool_.hosts()) {
      const bool may_be_it = known != nullptr ? &host == known : host.own_name.empty();
      if (may_be_it && host.state == Host::State::kUsable) probes_.ask(host, host_timeout_ / 2);
    }
  }
}

void Watch::judge() {
  if (!testimony_.has_failed()) {
    const bool is_ending =
        testimony_.codes.size() > testimony_.codes.count(0) || testimony_.have_all_ended();
    if (is_ending && !ending_since_) ending_since_ = now_;
    if (!ending_since_ || now_ - *ending_since_ < kTimeToLeave) return;
    code_if_dismissed_ = 0;
    return dismiss();
  }
  if (!failed_at_) {
    failed_at_ = now_;
    if (!testimony_.death.empty()) reader_.expect_complaints();
    asked_to_save_ = testimony_.step && !testimony_.agreed && !testimony_.have_all_ended();
    if (asked_to_save_) {
      saving_until_ = std::max(saving_until_, now_ + kTimeToAnswer);
      launcher_.send(SIGUSR2);
    }
  }
  const bool is_rank_lost = !testimony_.death.empty() || !testimony_.suspects.empty();
  const bool is_done =
      asked_to_save_ ? testimony_.agreed || now_ > saving_until_
                     : (is_rank_lost && (testimony_.is_explained || !testimony_.run.empty())) ||
                           now_ - *failed_at_ > kTimeToExplain;
  if (is_done || testimony_.have_all_ended()) dismiss();
}

void Watch::dismiss() {
  if (dismissed_at_) return;
  dismissed_at_ = now_;
  reader_.expect_complaints();
  hasten();
}

void Watch::hasten() {
  if (dismissals_ == std::ssize(kDismissals)) return;
  const auto [after, signal] = kDismissals[dismissals_];
  if (now_ - *dismissed_at_ < after) return;
  ++dismissals_;
  if (signal == SIGKILL) return launcher_.kill();
  launcher_.send(SIGCONT);  // A rank suspends mpirun when it gets TERM.
  launcher_.send(signal);
}

}  // namespace lockstep::supervisor
