#include "supervisor/supervisor.h"

#include <fmt/chrono.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <random>

#include "core/error.h"
#include "core/host.h"
#include "supervisor/attempt.h"
#include "supervisor/warden.h"
#include "supervisor/watch.h"

namespace lockstep::supervisor {
namespace {

// A lost host is asked again no sooner than this, since its silence delays a restart.
constexpr double kSecondsBetweenAsks = 300;

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

class Supervisor {
 public:
  explicit Supervisor(const Options& options) : options_(options) {
    std::random_device random;
    attempt_.supervisor = fmt::format("{:08x}{:08x}", random(), random());
    adopt_orphans();
  }

  int run() {
    for (attempt_.job_began = seconds_since_1970();; ++attempt_.restart) {
      const Watch::Result result = launch();
      const Testimony& testimony = result.testimony;
      if (!testimony.run.empty()) run_ = testimony.run;
      if (!testimony.death.empty() && !testimony.is_explained) say("error: " + testimony.death);
      if (!is_orderly(result.code)) clear_this_host();
      if (!is_training_fault(result) || !prepare_restart(result)) {
        write_outcome();
        return result.code;
      }
    }
  }

 private:
  Watch::Result launch() {
    attempt_.launched = seconds_since_1970();
    const double timeout =
        commands_.is_on_this_host() ? 0 : static_cast<double>(options_.host_timeout);
    Words words = {std::string(kWardenFlag), attempt_.text(), fmt::format("{}", timeout / 10),
                   options_.program};
    words.insert(words.end(), options_.arguments.begin(), options_.arguments.end());
    const Command command = commands_.command(pool_.place(), words, attempt_.restart > 0);
    return Watch(command, signals_, pool_, commands_, timeout).run();
  }

  // The processes that a killed launcher leaves have become our children.
  static void clear_this_host() {
    kill_descendants(::getpid());
    while (::waitpid(-1, nullptr, WNOHANG) > 0) continue;
  }

  bool is_training_fault(const Watch::Result& result) const {
    const Testimony& testimony = result.testimony;
    if (is_orderly(result.code) || result.was_asked_to_stop || testimony.is_interrupted)
      return false;
    const bool is_train = !options_.arguments.empty() && options_.arguments[0] == "train";
    if (!testimony.death.empty()) return !run_.empty() || is_train;
    // A script that fails after its run has ended well would only fail again.
    return !run_.empty() && !(testimony.agreed && is_orderly(*testimony.agreed));
  }

  // Decides whether and where the ranks start again, and says so.
  bool prepare_restart(const Watch::Result& result) {
    const Testimony& testimony = result.testimony;
    if (made_progress(result)) restarts_in_vain_ = 0;
    pool_.learn_ranks(testimony.size);
    std::error_code unreadable;
    if (!run_.empty() && std::filesystem::exists(run_ / "STOP", unreadable)) {
      say(fmt::format("Not restarting, since {} exists", (run_ / "STOP").string()));
      return false;
    }
    if (options_.restarts > 0 && !find_lost_hosts(testimony)) return false;
    if (!leave_out_faulty_hosts(testimony) || options_.restarts == 0) return false;
    const int64_t ranks = pool_.place().ranks.value_or(options_.min_ranks);
    if (!has_enough_hosts()) {
      say(ranks == 0 ? "error: no host is left to restart on"
                     : fmt::format("error: the hosts that are left hold {} rank(s), and "
                                   "--min-ranks is {}",
                                   ranks, options_.min_ranks));
      return false;
    }
    if (restarts_in_vain_ >= options_.restarts) {
      give_up();
      return false;
    }
    // An error that is no death may be a file system's, which needs time to come back.
    const auto pause = static_cast<double>(restarts_in_vain_ * restarts_in_vain_);
    const bool is_error = testimony.death.empty() && testimony.suspects.empty();
    if (is_error && !wait(std::min(pause, 60.0))) return false;
    ++restarts_in_vain_;
    say(fmt::format("Restart {}{}", attempt_.restart + 1,
                    pool_.place().ranks ? fmt::format(", on {} rank(s)", ranks) : ""));
    return true;
  }

  // Only a step that no attempt has reached is progress, or a run could go round in circles.
  bool made_progress(const Watch::Result& result) {
    bool progress = false;
    for (const auto& [run, step] : result.furthest) {
      int64_t& furthest = furthest_.try_emplace(run, result.first.at(run)).first->second;
      progress = progress || step > furthest;
      furthest = std::max(furthest, step);
    }
    return progress;
  }

  bool has_enough_hosts() const {
    const Placement placement = pool_.place();
    const bool is_whole = placement.hosts.empty() && placement.ranks != 0;
    return is_whole || placement.ranks.value_or(options_.min_ranks) >= options_.min_ranks;
  }

  // Asks each host whose ranks have not all reported their end. Returns false if told to stop.
  bool find_lost_hosts(const Testimony& testimony) {
    std::set<const Host*> cleared;
    for (const std::string& name : testimony.cleared_hosts()) cleared.insert(pool_.find(name));
    if (!options_.uses_srun) cleared.insert(pool_.find(host_name()));
    const double now = steady_seconds();
    Probes probes(commands_, attempt_.supervisor);
    for (Host& host : pool_.hosts()) {
      const bool is_due =
          host.state == Host::State::kUsable
              ? !cleared.contains(&host)
              : host.state == Host::State::kLost && now - host.lost_at > kSecondsBetweenAsks;
      if (is_due) probes.ask(host, static_cast<double>(options_.host_timeout) / 2);
    }
    while (!probes.advance()) {
      if (!wait(0.02)) return false;
    }
    for (const Host& host : pool_.hosts()) {
      if (host.state == Host::State::kLost && announced_lost_.insert(host.name).second)
        say(fmt::format("warning: {} does not answer, and is left out", host.name));
      if (host.state == Host::State::kUsable && announced_lost_.erase(host.name) > 0)
        say(fmt::format("{} answers again", host.name));
    }
    return true;
  }

  // Returns false if a host must be left out and cannot be.
  bool leave_out_faulty_hosts(const Testimony& testimony) {
    for (const std::string& name : testimony.blamed) {
      Host* host = pool_.find(name);
      if (host == nullptr) {
        say(fmt::format("error: {} computes wrongly; start the run again without it", name));
        return false;
      }
      host->state = Host::State::kFaulty;
      say(fmt::format("warning: {} computes wrongly, and is left out", host->name));
    }
    std::set<std::string> in_use;
    for (const auto& [number, rank] : testimony.ranks) in_use.insert(rank.host);
    // What strikes every host at once is the program's fault.
    if (in_use.size() > 1 && std::ranges::includes(testimony.suspects, in_use)) return true;
    for (const std::string& name : testimony.suspects) {
      Host* host = pool_.find(name);
      if (host == nullptr || !HostPool::suspect(*host, steady_seconds()) ||
          host->state == Host::State::kFaulty) {
        continue;
      }
      const Host::State former = std::exchange(host->state, Host::State::kFaulty);
      if (has_enough_hosts()) {
        say(fmt::format("warning: {} has failed {} times within an hour, and is left out",
                        host->name, host->failures.size()));
      } else {
        host->state = former;  // A host that fails often is better than none.
      }
    }
    return true;
  }

  void give_up() {
    say(fmt::format(
        "error: gave up after {} restart(s) in a row with no new checkpoint (--restarts)",
        restarts_in_vain_));
    gave_up_ = true;
    // Other hosts may do better than one that was kept only for want of them.
    for (Host& host : pool_.hosts()) {
      if (host.state != Host::State::kUsable ||
          std::ssize(host.failures) < HostPool::kMostFailures) {
        continue;
      }
      host.state = Host::State::kFaulty;
      gave_up_ = false;
    }
  }

  // Returns false if a signal has asked to stop.
  bool wait(double seconds) const {
    const double end = steady_seconds() + seconds;
    do {
      if (!signals_.wait(std::max(0.0, end - steady_seconds())).empty()) return false;
    } while (steady_seconds() < end);
    return true;
  }

  // The run's log has what the terminal showed.
  void say(const std::string& text) const {
    const std::string line = without_controls(text) + '\n';
    write_error_stream(line);
    std::error_code unreadable;
    if (run_.empty() || !std::filesystem::is_regular_file(run_ / "train.log", unreadable)) return;
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    ::localtime_r(&now, &local);
    std::ofstream(run_ / "train.log", std::ios::app) << fmt::format("{:%F %T} {}", local, line);
  }

  void write_outcome() {
    if (options_.outcome_file.empty()) return;
    std::ofstream file(options_.outcome_file);
    for (const Host& host : pool_.hosts()) {
      if (host.state == Host::State::kUsable) continue;
      file << (host.state == Host::State::kLost ? "lost " : "faulty ") << host.name << '\n';
    }
    if (gave_up_) file << "gave-up\n";
    if (!file.flush()) say(fmt::format("warning: cannot write {}", options_.outcome_file));
  }

  const Options& options_;
  LaunchCommands commands_{options_};
  HostPool pool_{commands_.hosts(), commands_.ranks(), options_.spares};
  const Signals signals_{SIGINT, SIGTERM, SIGHUP, SIGUSR1};
  Attempt attempt_;
  std::filesystem::path run_;
  std::map<std::string, int64_t> furthest_;  // The furthest step of each run.
  int64_t restarts_in_vain_ = 0;
  std::set<std::string> announced_lost_;
  bool gave_up_ = false;
};

}  // namespace

int supervise(const Options& options) {
  return Supervisor(options).run();
}

}  // namespace lockstep::supervisor
