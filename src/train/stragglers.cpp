#include "train/stragglers.h"

#include <algorithm>
#include <set>

#include "core/log.h"
#include "core/text.h"

namespace lockstep {
namespace {

constexpr double kCostlyShare = 0.2;
constexpr double kLongestReviewPeriod = 60;
constexpr int64_t kProbeBytes = 4 << 20;

double busy_seconds(const RankPace& pace) {
  return pace.loading + pace.computing;
}

// Returns the median, among all ranks but one, of a time for one micro-batch.
template <class Time>
double median_of_others(std::span<const RankPace> ranks, const RankPace& one, const Time& time) {
  std::vector<double> times;
  for (const RankPace& pace : ranks) {
    if (&pace != &one)
      times.push_back(std::invoke(time, pace) / static_cast<double>(pace.micro_batches));
  }
  const auto middle = times.begin() + (std::ssize(times) / 2);
  std::ranges::nth_element(times, middle);
  return *middle;
}

// Collective. Neighbours in a ring of `leaders` trade bytes, in turns that share no host.
std::vector<double> time_links(Communicator& comm, const std::vector<int>& leaders) {
  const size_t links = leaders.size() == 2 ? 1 : leaders.size();
  double own_link = 0;
  for (size_t turn = 0; turn < 3; ++turn) {
    comm.barrier();
    for (size_t link = 0; link < links; ++link) {
      if (turn != (link + 1 == leaders.size() ? 2 : link % 2)) continue;
      const int next = leaders[(link + 1) % leaders.size()];
      if (comm.rank() == leaders[link]) own_link = comm.time_exchange(next, kProbeBytes);
      if (comm.rank() == next) comm.time_exchange(leaders[link], kProbeBytes);
    }
  }
  const std::vector<double> by_rank = comm.all_gather(own_link);
  std::vector<double> seconds(links);
  for (size_t link = 0; link < links; ++link) seconds[link] = by_rank[leaders[link]];
  return seconds;
}

}  // namespace

std::optional<Straggler> find_slow_rank(std::span<const RankPace> ranks) {
  const RankPace& slowest = *std::ranges::max_element(ranks, {}, busy_seconds);
  const auto usual = [&](const auto& time) {
    return median_of_others(ranks, slowest, time) * static_cast<double>(slowest.micro_batches);
  };
  const double busy = busy_seconds(slowest);
  if (busy - usual(busy_seconds) <= kCostlyShare * slowest.seconds) return std::nullopt;
  const bool loads =
      slowest.loading - usual(&RankPace::loading) > slowest.computing - usual(&RankPace::computing);
  return Straggler{static_cast<int>(&slowest - ranks.data()), loads ? "loading" : "computing",
                   busy / usual(busy_seconds)};
}

std::optional<Straggler> find_slow_host(std::span<const double> link_seconds) {
  const size_t hosts = link_seconds.size();
  std::optional<Straggler> slowest;
  for (size_t host = 0; host < hosts && hosts > 2; ++host) {
    const double slowdown = std::min(link_seconds[host], link_seconds[(host + hosts - 1) % hosts]) /
                            std::ranges::min(link_seconds);
    if (slowdown > (slowest ? slowest->slowdown : 3))
      slowest = {static_cast<int>(host), "network", slowdown};
  }
  return slowest;
}

StragglerWatch::StragglerWatch(Communicator& comm, Reporter& reporter, int64_t micro_batches)
    : comm_(comm),
      reporter_(reporter),
      pace_{.host = comm.host(), .micro_batches = micro_batches} {}

void StragglerWatch::add(const StepTimes& times, double device_seconds) {
  if (!std::exchange(is_warm_, true)) return;  // The first step allocates and compiles.
  pace_.seconds += times.seconds;
  pace_.loading += times.waiting_for_data;
  // A host that runs ahead of its GPU spends as long on a step as the slowest GPU does.
  pace_.computing += comm_.device().is_cpu()
                         ? times.seconds - times.waiting_for_data - times.waiting_for_ranks
                         : device_seconds;
}

bool StragglerWatch::is_due() const {
  return comm_.size() > 1 && since_review_.seconds() > period_;
}

void StragglerWatch::review(int64_t step) {
  const std::vector<RankPace> ranks = comm_.all_gather(pace_);
  pace_ = {.host = pace_.host, .micro_batches = pace_.micro_batches};
  since_review_ = {};
  period_ = std::min(1.5 * period_, kLongestReviewPeriod);
  if (ranks.front().seconds == 0) return;

  const std::optional<Straggler> slow = find_slow_rank(ranks);
  const bool again =
      slow && suspect_ && slow->rank == suspect_->rank && slow->cause == suspect_->cause;
  times_suspected_ = again ? times_suspected_ + 1 : 1;
  suspect_ = slow;
  if (slow && times_suspected_ == 2) name(step, *slow, ranks[slow->rank].host);

  const RankPace& busiest = *std::ranges::max_element(ranks, {}, busy_seconds);
  const double waiting = 1 - (busy_seconds(busiest) / busiest.seconds);
  // The links are timed when the waiting has lasted, and then about once an hour.
  constexpr int64_t kReviewsBetweenProbes = 60;
  reviews_spent_waiting_ = waiting > kCostlyShare ? reviews_spent_waiting_ + 1 : 0;
  if (reviews_spent_waiting_ % kReviewsBetweenProbes == 2) look_at_network(step, ranks, waiting);
}

void StragglerWatch::look_at_network(int64_t step, std::span<const RankPace> ranks,
                                     double waiting) {
  std::vector<int> leaders;
  std::set<std::string> hosts;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (hosts.insert(ranks[rank].host).second) leaders.push_back(rank);
  }
  if (leaders.size() < 2) return;
  const std::vector<double> links = time_links(comm_, leaders);
  if (std::optional<Straggler> slow = find_slow_host(links)) {
    slow->rank = leaders[slow->rank];
    return name(step, *slow, ranks[slow->rank].host);
  }
  const size_t slowest = std::ranges::max_element(links) - links.begin();
  const std::vector<std::string> ends = {ranks[leaders[slowest]].host,
                                         ranks[leaders[(slowest + 1) % leaders.size()]].host};
  const double rate = static_cast<double>(kProbeBytes) / links[slowest];
  log::info(
      "All ranks wait for the network {:.0f}% of the time. The slowest link that was timed, from "
      "{} to {}, carries {}/s",
      100 * waiting, ends[0], ends[1], format_bytes(rate));
  reporter_.event(step, "slow_network", {{"hosts", ends}, {"bytes_per_second", rate}});
}

void StragglerWatch::name(int64_t step, const Straggler& straggler, const std::string& host) {
  log::warning(
      "rank {} on {} holds the others up: its {} is slow, and it takes {:.1f} times as long as "
      "they do",
      straggler.rank, host, straggler.cause, straggler.slowdown);
  reporter_.event(step, "straggler",
                  {{"rank", int64_t{straggler.rank}},
                   {"host", host},
                   {"cause", straggler.cause},
                   {"slowdown", straggler.slowdown}});
}

}  // namespace lockstep
