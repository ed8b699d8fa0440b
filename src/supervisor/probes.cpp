#include "supervisor/probes.h"

#include <algorithm>

#include "supervisor/warden.h"

namespace lockstep::supervisor {

void Probes::ask(Host& host, double seconds) {
  if (std::ranges::count(open_, &host, &Probe::host) == 0) open_.push_back({&host, seconds});
}

bool Probes::advance() {
  constexpr int kMostAtOnce = 32;
  int running = 0;
  for (auto probe = open_.begin(); probe != open_.end() && running < kMostAtOnce;) {
    if (is_over(*probe)) {
      probe = open_.erase(probe);
    } else {
      ++probe;
      ++running;
    }
  }
  return open_.empty();
}

bool Probes::is_over(Probe& probe) {
  if (!probe.child) {
    const Command command = commands_.probe(*probe.host, {std::string(kProbeFlag), supervisor_});
    probe.child = std::make_unique<Child>(command, Child::Capture::kOutput);
    probe.began = steady_seconds();
  }
  const bool ended = probe.child->status() || steady_seconds() - probe.began > probe.seconds;
  probe.output += probe.child->read();
  if (!ended) return false;
  const size_t mark = probe.output.find(kWardenMark);
  const Words answer =
      split_words(mark != std::string::npos ? probe.output.substr(mark + kWardenMark.size()) : "");
  if (!answer.empty()) probe.host->own_name = answer[0];
  probe.host->state = answer.empty() ? Host::State::kLost : Host::State::kUsable;
  if (answer.empty()) probe.host->lost_at = steady_seconds();
  return true;
}

}  // namespace lockstep::supervisor
