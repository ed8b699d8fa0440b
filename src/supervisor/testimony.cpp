#include "supervisor/testimony.h"

#include <algorithm>
#include <csignal>

#include "core/error.h"
#include "supervisor/warden.h"

namespace lockstep::supervisor {
namespace {

constexpr int kFailure = static_cast<int>(ExitCode::kFailed);
constexpr int kStopped = static_cast<int>(ExitCode::kContinue);

bool is_final(int64_t code) {
  return code == static_cast<int>(ExitCode::kBadInput) ||
         code == static_cast<int>(ExitCode::kDiverged);
}

}  // namespace

std::string signal_name(int64_t number) {
  static const std::map<int64_t, const char*> names = {
      {SIGHUP, "HUP"},   {SIGINT, "INT"},   {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},   {SIGTRAP, "TRAP"},
      {SIGABRT, "ABRT"}, {SIGBUS, "BUS"},   {SIGFPE, "FPE"},   {SIGKILL, "KILL"}, {SIGUSR1, "USR1"},
      {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"}, {SIGPIPE, "PIPE"}, {SIGALRM, "ALRM"}, {SIGTERM, "TERM"},
      {SIGXCPU, "XCPU"}, {SIGXFSZ, "XFSZ"}, {SIGSYS, "SYS"}};
  return names.contains(number) ? fmt::format("SIG{}", names.at(number))
                                : fmt::format("signal {}", number);
}

void Testimony::add(const Message& message, bool is_provoked) {
  using Kind = Message::Kind;
  const auto& [kind, text, number, rank] = message;
  if (kind == Kind::kRun) {
    // Each rank may announce the same run, and a script may go on to another.
    if (text != run || agreed) step = agreed = std::nullopt;
    run = text;
  }
  if (kind == Kind::kStep) step = number;
  if (kind == Kind::kBlame) blamed.insert(text);
  if (kind == Kind::kSuspect) suspects.insert(text);
  if (kind == Kind::kEnded) agreed = number;
  if (kind == Kind::kError) is_explained = true;
  if (kind == Kind::kSrunEnded) is_cut_short = true;
  if (kind == Kind::kUp) {
    size = number;
    ranks.try_emplace(rank, text);
  }
  if (kind == Kind::kExited || kind == Kind::kKilled) ranks[rank] = {text, true};
  if (is_provoked) return;

  if (kind == Kind::kExited) {
    codes.insert(number);
    if (number != 0 && number != kStopped && !first_error) first_error = number;
    // A shell or a container that wraps the rank reports its death in this way.
    if (number > 128 && number <= 128 + SIGSYS)
      add({Kind::kKilled, text, number - 128, rank}, false);
  } else if ((kind == Kind::kKilled || kind == Kind::kWardenKilled) && number == SIGUSR1) {
    is_interrupted = true;
    if (death.empty()) death = "interrupted";
  } else if (kind == Kind::kKilled || kind == Kind::kWardenKilled) {
    note_death(text, fmt::format("rank {} on {}: killed by {}", rank, text, signal_name(number)));
  } else if (kind == Kind::kPeerDropped) {
    note_death(text, fmt::format("a rank on {} died", text));
  } else if (kind == Kind::kDaemonLost) {
    note_death(text,
               fmt::format("mpirun has lost {}: the host, its link or its daemon is down", text));
  } else if (kind == Kind::kNodeFailed) {
    note_lost_host(text, fmt::format("Slurm reports that {} has failed", text));
  }
}

void Testimony::note_death(const std::string& host, const std::string& description) {
  if (!host.empty()) suspects.insert(host);
  if (death.empty()) death = description;
}

void Testimony::note_lost_host(const std::string& host, const std::string& description) {
  note_death(host, description);
  lost.insert(host);
}

bool Testimony::have_all_ended() const {
  return size > 0 && std::ssize(ranks) == size && std::ranges::all_of(ranks, [&](const auto& rank) {
           return rank.second.has_ended || lost.contains(rank.second.host);
         });
}

std::set<std::string> Testimony::cleared_hosts() const {
  std::set<std::string> hosts;
  for (const auto& [number, rank] : ranks) hosts.insert(rank.host);
  for (const auto& [number, rank] : ranks) {
    if (!rank.has_ended || lost.contains(rank.host)) hosts.erase(rank.host);
  }
  return std::ssize(ranks) == size ? hosts : std::set<std::string>();
}

bool Testimony::has_failed() const {
  if (!death.empty() || (agreed == kFailure && !(suspects.empty() && blamed.empty()))) return true;
  return !std::ranges::all_of(codes, is_orderly);
}

int Testimony::exit_code(int launcher_code) const {
  if (first_error && is_final(*first_error)) return static_cast<int>(*first_error);
  // A rank that dies on its way out changes nothing about a run that has stopped.
  if (!death.empty())
    return agreed && (is_final(*agreed) || agreed == kStopped) ? static_cast<int>(*agreed)
                                                               : kFailure;
  if (first_error) return static_cast<int>(*first_error);
  if (codes.contains(kStopped)) return kStopped;
  return codes.empty() && agreed.value_or(0) != 0 ? static_cast<int>(*agreed) : launcher_code;
}

bool Testimony::bears_out_success() const {
  // An option of the launcher may send all that the ranks say to files.
  return have_all_ended() || (!is_cut_short && (ranks.empty() || agreed || !codes.empty()));
}

}  // namespace lockstep::supervisor
