#include "supervisor/hosts.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "core/error.h"
#include "supervisor/system.h"

namespace lockstep::supervisor {
namespace {

constexpr int64_t kMostSlots = 1'000'000;

// One side may give the domain, and a hostfile the user. An address has no short form.
std::string short_host_name(std::string name) {
  name.erase(0, name.find('@') + 1);
  return name.find_first_not_of("0123456789.") == std::string::npos
             ? name
             : name.substr(0, name.find('.'));
}

}  // namespace

std::vector<Host> parse_hostfile(const std::string& text) {
  std::vector<Host> hosts;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::string fields = line.substr(0, std::min(line.find('#'), line.find("//")));
    std::ranges::replace(fields, '=', ' ');
    const Words words = split_words(fields);
    if (words.empty()) continue;
    if (words[0].starts_with('^') || words[0].starts_with('+')) return {};  // Only mpirun can tell.
    int64_t slots = 1;
    for (size_t i = 1; i + 1 < words.size(); ++i) {
      if (words[i] == "slots" || words[i] == "count" || words[i] == "cpu")
        slots = std::clamp<int64_t>(parse_integer(words[i + 1]).value_or(1), 0, kMostSlots);
    }
    const auto known = std::ranges::find(hosts, words[0], &Host::name);
    Host& host = known != hosts.end() ? *known : hosts.emplace_back(Host{words[0], 0});
    host.slots += slots;
    host.lines += line + '\n';
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
  return hosts;
}

std::vector<int64_t> parse_tasks_per_node(const std::string& text) {
  std::vector<int64_t> counts;
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, ',');) {
    const size_t bracket = part.ends_with(')') ? part.find("(x") : std::string::npos;
    const std::optional<int64_t> tasks = parse_integer(part.substr(0, bracket));
    const std::optional<int64_t> nodes =
        bracket == std::string::npos
            ? 1
            : parse_integer(part.substr(bracket + 2, part.size() - bracket - 3));
    if (!tasks || !nodes || *tasks < 1 || *nodes < 1 || *nodes > kMostSlots) return {};
    counts.insert(counts.end(), *nodes, *tasks);
  }
  return counts;
}

HostPool::HostPool(std::vector<Host> hosts, std::optional<int64_t> ranks, int64_t spares)
    : hosts_(std::move(hosts)), ranks_(ranks), working_(hosts_.size() - spares) {
  if (spares > 0 && spares >= std::ssize(hosts_)) {
    fail_input("--spares {} needs a hostfile or a Slurm job with more hosts than that, not {}",
               spares, hosts_.size());
  }
}

Host* HostPool::find(const std::string& name) {
  for (Host& host : hosts_) {
    if (host.own_name == name || host.name == name) return &host;
  }
  const auto is_alike = [&](const Host& host) {
    return host.own_name.empty() && short_host_name(host.name) == short_host_name(name);
  };
  if (std::ranges::count_if(hosts_, is_alike) != 1) return nullptr;
  return &*std::ranges::find_if(hosts_, is_alike);
}

void HostPool::learn_ranks(int64_t ranks) {
  if (!ranks_ && ranks > 0) ranks_ = ranks;
}

Placement HostPool::place() const {
  std::vector<Host> usable;
  int64_t first_slots = 0;
  int64_t slots = 0;
  for (size_t i = 0; i < hosts_.size(); ++i) {
    if (i < working_) first_slots += hosts_[i].slots;
    if (hosts_[i].state != Host::State::kUsable || usable.size() == working_) continue;
    usable.push_back(hosts_[i]);
    slots += hosts_[i].slots;
  }
  if (usable.size() == hosts_.size()) return {ranks_};
  if (usable.empty()) return {0};
  if (!ranks_) return {std::nullopt, usable};
  // A job that had more ranks than slots keeps that ratio.
  const int64_t room = *ranks_ > first_slots ? *ranks_ * slots / first_slots : slots;
  return {std::min(*ranks_, room), usable};
}

bool HostPool::suspect(Host& host, double now) {
  std::erase_if(host.failures, [&](double time) { return now - time > kFailureWindowSeconds; });
  host.failures.push_back(now);
  return std::ssize(host.failures) >= kMostFailures;
}

}  // namespace lockstep::supervisor
