#include "tools/tune.h"

#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/log.h"
#include "core/text.h"
#include "run/clock.h"
#include "run/folder.h"
#include "tools/tune_trial.h"

namespace lockstep {
namespace {

using Settings = std::vector<std::string>;

constexpr double kLeastGain = 1.03;  // A smaller one is lost in the noise of a short trial.
constexpr int kPlannedTrials = 16;
constexpr double kShareForSearch = 0.7;  // The rest confirms what was found.

// Values of one key, which are tried in order for as long as each is faster than the last.
struct Knob {
  std::string key;
  std::vector<std::string> values;
  std::string changes = {};  // How it changes the result, if by more than rounding.
  double growth = 1;         // At most this many times the memory is needed by each value.
};

template <class T>
std::vector<std::string> as_values(std::initializer_list<T> numbers) {
  std::vector<std::string> values;
  for (const T& number : numbers) values.push_back(fmt::format("{}", number));
  return values;
}

// Each is the nearest divisor of the batch that is at least twice, or at most half, the last.
Knob micro_batches(const RunOptions& run, int ranks, bool larger) {
  Knob knob{"run.micro_batch", {}, "batch norm's statistics, and the random draws in networks"};
  int64_t last = run.micro_batch;
  for (int64_t size = last; size >= 1 && size * ranks <= run.batch; size += larger ? 1 : -1) {
    if (run.batch % size != 0 || (larger ? size < 2 * last : 2 * size > last || size < 2)) continue;
    knob.values.push_back(std::to_string(size));
    knob.growth = std::max(knob.growth, static_cast<double>(size) / static_cast<double>(last));
    last = size;
  }
  return knob;
}

// Such a loss may take a second derivative, which a recomputed network lacks.
bool is_called_by_a_loss(const Recipe& recipe, const std::string& network) {
  return std::ranges::any_of(recipe.phases, [&](const PhaseSpec& phase) {
    return std::ranges::any_of(phase.losses, [&](const LossSpec& spec) {
      return std::ranges::count(spec.loss->calls(), network, &NetworkCall::network) > 0;
    });
  });
}

std::vector<Knob> knobs_of(const Recipe& recipe, const Trial& first, const Communicator& comm) {
  const RunOptions& run = recipe.run;
  const bool on_cpu = comm.device().is_cpu();
  const int64_t loaders = first.loader_threads;
  std::vector<Knob> knobs;
  if (!recipe.data.empty()) {
    const int64_t more = std::max<int64_t>(2 * loaders, 1);
    knobs.push_back({"run.loader_threads", as_values({more, 2 * more})});
    if (loaders > 0) knobs.push_back({"run.loader_threads", as_values({loaders / 2})});
  }
  if (on_cpu && first.threads > 1) {
    knobs.push_back(
        {"run.threads", as_values({first.threads / 2}), run.exact ? "the last bits" : ""});
  }
  for (const auto& [name, spec] : recipe.networks) {
    if (!recipe.trains(name) || is_called_by_a_loss(recipe, name)) continue;
    constexpr double kGrowthWithoutRecomputing = 4;
    knobs.push_back({fmt::format("networks.{}.recompute", name), as_values({!spec.recompute}), "",
                     spec.recompute ? kGrowthWithoutRecomputing : 1});
  }
  if (on_cpu)
    knobs.push_back({"run.tuned", as_values({!run.tuned}), run.exact ? "the last bits" : ""});
  if (comm.size() > 1) {
    knobs.push_back({"run.bucket_mb", as_values({run.bucket_mb / 4})});
    knobs.push_back({"run.bucket_mb", as_values({std::min(run.bucket_mb * 4, 2000.0)})});
    if (!run.shard_optimizer) knobs.push_back({"run.shard_optimizer", {"true"}});
  }
  knobs.push_back(micro_batches(run, comm.size(), /*larger=*/true));
  knobs.push_back(micro_batches(run, comm.size(), /*larger=*/false));
  if (!on_cpu && !run.half_type() && run.scalar_type() == at::kFloat)
    knobs.push_back({"run.precision", {"bf16"}, "networks keep 8 bits of each number"});
  std::ranges::stable_partition(knobs, [](const Knob& knob) { return knob.changes.empty(); });
  return knobs;
}

class Tuner {
 public:
  Tuner(const CheckRequest& request, double seconds, Communicator& comm)
      : request_(request), seconds_(seconds), comm_(comm) {}

  void run() {
    const Recipe recipe = recipe_with({});
    if (std::ranges::all_of(recipe.phases, [](const PhaseSpec& p) { return p.trains.empty(); }))
      fail_input("--tune times training, but the recipe has no phase that trains");
    recipe.run.check_ranks(comm_.size());
    comm_.use_device(recipe.run.device);
    const Trial first = last_ = measure({});
    best_rate_ = first.rate;
    line("Samples a second on {} rank(s) of {}", comm_.size(),
         comm_.device().is_cpu() ? "the CPU" : "GPUs");
    line("  {:<40} {:.4g}", "as it is", first.rate);
    Settings keeping;
    for (const Knob& knob : knobs_of(recipe, first, comm_)) {
      turn(knob);
      if (knob.changes.empty()) keeping = best_;
    }
    conclude(keeping);
  }

 private:
  template <class... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    if (comm_.rank() != 0) return;
    fmt::print("{}\n", printable(fmt::format(text, std::forward<Args>(args)...), true));
    std::fflush(stdout);
  }

  Recipe recipe_with(const Settings& settings) const {
    Settings all = request_.overrides;
    all.insert(all.end(), settings.begin(), settings.end());
    const fs::path& source = request_.recipe;
    return load_recipe(is_run_folder(source) ? source / "recipe.toml" : source, all);
  }

  Trial measure(const Settings& settings) {
    comm_.set_activity(fmt::format("the trial of {}", fmt::join(settings, ", ")));
    log::set_quiet(true);
    const auto speak = c10::make_scope_exit([&] { log::set_quiet(comm_.rank() != 0); });
    return run_trial(recipe_with(settings), seconds_ / kPlannedTrials, comm_);
  }

  // Returns why the setting is not to be tried, or "".
  std::string obstacle(const Knob& knob, const Settings& settings) {
    constexpr double kMargin = 1.1;
    if (knob.growth > 1 && last_.headroom < kMargin * knob.growth)
      return "it may not fit in memory";
    if (comm_.broadcast(watch_.seconds() > kShareForSearch * seconds_))
      return "no time was left; give --tune more seconds";
    try {
      recipe_with(settings);
    } catch (const InputError&) {
      return "the recipe does not allow it";
    }
    return "";
  }

  void turn(const Knob& knob) {
    const auto is_of_knob = [&](const std::string& setting) {
      return setting.starts_with(knob.key + '=');
    };
    if (std::ranges::any_of(best_, is_of_knob)) return;  // The other direction has won.
    for (const std::string& value : knob.values) {
      Settings settings = best_;
      std::erase_if(settings, is_of_knob);
      const std::string setting = settings.emplace_back(knob.key + '=' + value);
      if (const std::string why = obstacle(knob, settings); !why.empty())
        return line("  {:<40} not tried: {}", setting, why);
      try {
        last_ = measure(settings);
      } catch (const std::exception& error) {
        line("  {:<40} failed: {}", setting, message_of(error));
        if (comm_.size() > 1) throw;  // The other ranks may be waiting for this one.
        return;
      }
      const bool wins = last_.rate > kLeastGain * best_rate_;
      line("  {:<40} {:.4g}{}{}", setting, last_.rate, wins ? ", kept for the next trials" : "",
           knob.changes.empty() ? "" : "  (changes the result: " + knob.changes + ')');
      if (!wins) return;
      best_ = std::move(settings);
      best_rate_ = last_.rate;
    }
  }

  // The best of many noisy trials flatters itself, so the gains are measured afresh, in turn.
  void conclude(const Settings& keeping) {
    std::map<Settings, double> seconds_a_sample = {{{}, 0}, {keeping, 0}, {best_, 0}};
    for (int round = 0; round < 2 && seconds_a_sample.size() > 1; ++round) {
      for (auto& [settings, total] : seconds_a_sample) total += 1 / measure(settings).rate;
    }
    double gain_so_far = 1;
    const auto advise = [&](const Settings& settings, const char* effect) {
      const double gain = settings.empty() ? 1 : seconds_a_sample[{}] / seconds_a_sample[settings];
      if (gain < kLeastGain * gain_so_far) return;
      line("{:.2f} times as fast, {}:\n  --set {}", gain, effect, fmt::join(settings, " --set "));
      gain_so_far = gain;
    };
    advise(keeping, "with the same result up to rounding");
    advise(best_, "but with another result");
    if (gain_so_far == 1) line("No other setting that was tried is clearly faster.");
  }

  const CheckRequest& request_;
  double seconds_;
  Communicator& comm_;
  Stopwatch watch_;
  Settings best_;
  double best_rate_ = 0;
  Trial last_;
};

}  // namespace

void tune_recipe(const CheckRequest& request, double seconds, Communicator& comm) {
  constexpr double kMostSeconds = 24 * 3600;
  if (!(seconds > 0 && seconds <= kMostSeconds))
    fail_input("--tune takes up to {} seconds, and more than 0, but is {}", kMostSeconds, seconds);
  if (request.no_files || !request.preview.empty())
    fail_input("--tune trains on the stores, and goes with neither --no-files nor --preview");
  if (request.ranks != 1 && request.ranks != comm.size()) {
    fail_input(
        "--tune measures the {} rank(s) that it runs on; in place of --ranks, start it as "
        "`lockstep-run -n {} check ... --tune`",
        comm.size(), request.ranks);
  }
  Tuner(request, seconds, comm).run();
}

}  // namespace lockstep
