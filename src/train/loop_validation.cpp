// The loop's validations, and what follows from them: the best step, plateaus and early stops.
#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "engine/validation.h"
#include "infer/samples.h"
#include "recipe/run_length.h"
#include "train/loop.h"

namespace lockstep {
namespace {

// Returns whether a validation may have a metric that an earlier one lacks.
bool metrics_can_change(const Recipe& recipe) {
  const auto changes = [](const StepCondition& condition) {
    return condition.after > 0 || condition.before.has_value();
  };
  const auto starts_later = [&](const auto& metric) { return changes(metric.second.condition); };
  if (std::ranges::any_of(recipe.metrics, starts_later)) return true;
  return std::ranges::any_of(recipe.phases, [&](const PhaseSpec& phase) {
    return changes(phase.condition) ||
           std::ranges::any_of(phase.operations(),
                               [&](const auto& entry) { return changes(entry.first->condition); });
  });
}

// A run that may stop early keeps its best step unasked, since its last one is known to be worse.
// Once there is a best step it is followed, or RUN@best would name one that has been beaten.
std::optional<CheckpointOptions::Best> wanted_best(const Recipe& recipe, const Progress& progress) {
  if (recipe.checkpoint.best) return recipe.checkpoint.best;
  if (const auto& stop = recipe.run.early_stop)
    return CheckpointOptions::Best{stop->metric, stop->mode};
  if (const auto& best = progress.best) return CheckpointOptions::Best{best->metric, best->mode};
  return std::nullopt;
}

}  // namespace

bool TrainingLoop::validation_due(int64_t step) const {
  const int64_t every = recipe_.validation.every;
  return every > 0 && (step % every == 0 || step == recipe_.run.steps);
}

bool TrainingLoop::run_validation() {
  const Stopwatch watch;
  const int64_t step = progress_.step;
  comm_.set_activity(fmt::format("the validation after step {}", step));
  constexpr double kGuessedSeconds = 30;
  const auto timer = goodput_.time(GoodputLog::Work::kValidation);
  allow_for(progress_.validation_seconds > 0 ? progress_.validation_seconds : kGuessedSeconds);
  progress_.validation_pending = true;
  std::string worst_items;
  progress_.validation = validate(recipe_, data_, engine_.runner(), comm_, step, &worst_items);
  throw_if_any_failed(comm_, capture_fault(comm_, [&] { check_followed_metrics(); }));
  progress_.validation_pending = false;
  reporter_.validated(step, progress_.validation);
  reporter_.save_worst_items(step, worst_items);
  if (options_.folder != nullptr && !fault_.failed()) {
    const auto samples_of = [&](int64_t count) { return fixed_samples(data_, count); };
    fault_ = capture_fault(comm_, [&] {
      reporter_.save_samples(render_samples(recipe_, engine_.runner(), step, samples_of));
    });
  }
  progress_.validation_seconds = watch.seconds();
  // These ignore a run's extra last validation, or extending it would differ from not stopping.
  if (step % recipe_.validation.every == 0) {
    follow_plateaus();
    follow_early_stop();
  }
  return follow_best();
}

void TrainingLoop::check_followed_metrics() const {
  const auto check = [&](const std::string& where, const std::string& metric) {
    if (progress_.validation.contains(metric)) return;
    std::vector<std::string> names;
    for (const auto& [name, value] : progress_.validation) names.push_back(name);
    const std::string lack =
        fmt::format("{}: validation has no {}; {}", where, metric, suggest(metric, names));
    if (!metrics_can_change(recipe_)) throw InputError(lack);
    log::warning("{}", lack);
  };
  if (const auto& best = recipe_.checkpoint.best) check("checkpoint.best", best->metric);
  if (const auto& stop = recipe_.run.early_stop) check("run.early_stop", stop->metric);
  for (const PhaseSpec& phase : recipe_.phases) {
    const auto metric = phase.schedule ? phase.schedule->metric() : std::nullopt;
    if (metric && progress_.step > phase.condition.after) check(phase.where + ".schedule", *metric);
  }
}

std::string TrainingLoop::mode_of(const std::string& metric,
                                  const std::optional<std::string>& stated) const {
  return stated ? *stated : recipe_.mode_of(metric);
}

bool TrainingLoop::follow_best() {
  const auto wanted = wanted_best(recipe_, progress_);
  if (!wanted) return false;
  const auto found = progress_.validation.find(wanted->metric);
  if (found == progress_.validation.end() || !std::isfinite(found->second)) return false;
  const double value = found->second;
  const std::string mode = mode_of(wanted->metric, wanted->mode);
  auto& best = progress_.best;
  if (best && (wanted->metric != best->metric || mode != best->mode)) {
    progress_.kept_steps.insert(best->step);
  } else if (best && (mode == "min" ? value >= best->value : value <= best->value)) {
    return false;
  }
  best = {wanted->metric, mode, progress_.step, value};
  return true;
}

void TrainingLoop::follow_plateaus() {
  for (const PhaseSpec& phase : recipe_.phases) {
    const auto metric = phase.schedule ? phase.schedule->metric() : std::nullopt;
    if (!metric || progress_.step <= phase.condition.after) continue;
    const auto found = progress_.validation.find(*metric);
    if (found == progress_.validation.end()) continue;
    // Rank 0's value decides for all.
    const double value = comm_.broadcast(found->second);
    PlateauState& state = progress_.plateaus[phase.name];
    const double before = state.factor;
    phase.schedule->follow(value, state);
    if (state.factor == before) continue;
    log::info("{} has stopped improving: phase {} goes on at {:.3g} of its rate", *metric,
              phase.name, state.factor);
    reporter_.event(progress_.step, "plateau", {{"phase", phase.name}, {"factor", state.factor}});
  }
}

void TrainingLoop::follow_early_stop() {
  const auto& wanted = recipe_.run.early_stop;
  if (!wanted) return progress_.early_stop.reset();
  const auto found = progress_.validation.find(wanted->metric);
  if (found == progress_.validation.end()) return;
  // Rank 0's value decides for all.
  count_validation(comm_.broadcast(found->second), *wanted, mode_of(wanted->metric, wanted->mode),
                   progress_);
}

void TrainingLoop::report_early_stop() {
  const Progress::EarlyStop& state = *progress_.early_stop;
  log::info("Finished early at step {}: {} has not improved in {} validation(s)", progress_.step,
            state.metric, state.stale);
  MetricFields facts = {{"early_stop", state.metric}};
  if (const auto& best = progress_.best) {
    facts.emplace_back("best_step", best->step);
    facts.emplace_back("best_value", best->value);
    log::info("The best step is {}, with {} {:.4f}: {}@best", best->step, best->metric, best->value,
              options_.run.string());
  }
  reporter_.event(progress_.step, "finish", facts);
}

}  // namespace lockstep
