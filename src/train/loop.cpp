#include "train/loop.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "engine/faults.h"
#include "engine/validation.h"
#include "infer/samples.h"
#include "loader/loader.h"

namespace lockstep {
namespace {

constexpr int64_t kMostPendingSteps = 100;
constexpr double kMostPendingSeconds = 10;
// The device may lag this far behind the host, so a step can take that much longer than the last.
constexpr double kPauseSlack = kMostPendingSeconds;

bool divides(int64_t period, int64_t step) {
  return period > 0 && step % period == 0;
}

std::optional<double> seconds_of(const std::optional<Duration>& duration) {
  return duration ? std::optional(duration->seconds) : std::nullopt;
}

// Whether a validation may have a metric that an earlier one lacks.
bool metrics_can_change(const Recipe& recipe) {
  const auto changes = [](const StepCondition& condition) {
    return condition.after > 0 || condition.before.has_value();
  };
  return std::ranges::any_of(recipe.phases, [&](const PhaseSpec& phase) {
    return changes(phase.condition) ||
           std::ranges::any_of(phase.operations(),
                               [&](const auto& entry) { return changes(entry.first->condition); });
  });
}

}  // namespace

TrainingLoop::TrainingLoop(Training training, bool saved)
    : with_(std::move(training)),
      progress_(with_.engine.progress()),
      watcher_(with_.run, seconds_of(with_.recipe.run.time_limit), with_.folder != nullptr),
      checkpointer_(with_.recipe.checkpoint, to_toml(with_.recipe.tree), with_.engine, with_.comm,
                    with_.reporter, with_.folder, saved) {
  if (with_.profiled) profile_.emplace(*with_.profiled, with_.run, with_.comm);
  if (with_.folder != nullptr) with_.reporter.begin(with_.run, progress_.step);
}

ExitCode TrainingLoop::run(std::optional<int64_t> stop_at) {
  std::string reason;
  try {
    reason = run_steps(stop_at);
  } catch (const SharedFault& fault) {
    if (progress_.step > 0) save_last_step();
    with_.reporter.event(progress_.step, "fault", {{"cause", std::string(fault.what())}});
    with_.comm.barrier();
    throw;
  }
  return finish(reason);
}

std::string TrainingLoop::run_steps(std::optional<int64_t> stop_at) {
  if (progress_.step > 0) {  // A new run must not depend on the folder that it began from.
    checkpointer_.start();
    checkpointer_.finish();
  }
  if (std::exchange(progress_.validation_pending, false)) {
    if (validation_due(progress_.step)) run_validation();
    checkpointer_.amend();
  }
  Loader loader(with_.data, with_.engine.loader_plan(with_.machine.loader_threads));
  while (progress_.step < with_.recipe.run.steps) {
    if (stop_at && progress_.step >= *stop_at) return "--stop-at";
    if (profile_) profile_->between_steps(progress_.step);
    if (std::string reason = advance(loader); !reason.empty()) return reason;
    after_step();
  }
  return "";
}

std::string TrainingLoop::advance(Loader& loader) {
  const std::string name = fmt::format("step {}", progress_.step + 1);
  with_.comm.set_activity(name);
  RECORD_USER_SCOPE(name);
  LauncherPause::allow(step_seconds_ ? kPauseSlack + (3 * *step_seconds_)
                                     : with_.recipe.run.timeout.seconds);
  const Stopwatch watch;
  const double waited = with_.comm.seconds_waiting();
  // Before the ranks confer, so that they all learn of a rank that cannot read its samples.
  std::vector<MicroBatch> batches;
  if (fault_.empty()) {
    RECORD_USER_SCOPE("wait for data");
    fault_ = attempt(with_.comm, [&] {
      with_.reporter.check_writes();
      batches = loader.next();
    });
  }
  const double loading = watch.seconds();
  if (std::string reason = agree_to_stop(); !reason.empty()) return reason;

  with_.engine.advance(batches);
  progress_.validation.clear();
  step_seconds_ = watch.seconds();
  times_.seconds += *step_seconds_;
  times_.waiting_for_data += loading;
  times_.waiting_for_ranks += with_.comm.seconds_waiting() - waited;
  return "";
}

void TrainingLoop::after_step() {
  const CheckpointOptions& keeping = with_.recipe.checkpoint;
  const int64_t step = progress_.step;
  if (flush_due(step)) flush();
  const bool best = validation_due(step) && run_validation();
  if (divides(with_.recipe.run.check_replicas_every, step)) with_.engine.check_replicas();
  // While updates are being skipped, new checkpoints would only push out the last good ones.
  const bool regular = divides(keeping.every, step) && progress_.skips_in_a_row.empty();
  if (!regular && !best && !divides(keeping.keep_every, step)) return;
  LauncherPause::allow(with_.recipe.run.timeout.seconds);
  checkpointer_.start();
}

// Note [settling]. Steps leave their metrics and skips on the device, so the host runs ahead of it.
// They are read when something is to be logged or saved, and often enough to notice a divergence.
bool TrainingLoop::flush_due(int64_t step) const {
  const Recipe& recipe = with_.recipe;
  return overdue_ || with_.engine.pending_steps() >= kMostPendingSteps ||
         divides(recipe.log.every, step) || validation_due(step) ||
         divides(recipe.checkpoint.every, step) || divides(recipe.checkpoint.keep_every, step);
}

void TrainingLoop::flush() {
  if (with_.engine.pending_steps() == 0) return;
  const Stopwatch watch;
  StepResult result = with_.engine.flush();
  times_.seconds += watch.seconds();
  since_flush_.emplace();
  const auto fatal = std::ranges::find_if(
      result.skips, [&](const Skip& skip) { return skip.in_a_row >= with_.recipe.run.max_skips; });
  const bool diverged = fatal != result.skips.end();
  if (diverged) result.skips.erase(fatal + 1, result.skips.end());
  with_.reporter.steps_done(progress_, result, std::exchange(times_, {}));
  if (diverged) end_as_diverged(result.skips.back());
}

bool TrainingLoop::validation_due(int64_t step) const {
  const int64_t every = with_.recipe.validation.every;
  return every > 0 && (step % every == 0 || step == with_.recipe.run.steps);
}

bool TrainingLoop::run_validation() {
  const Stopwatch watch;
  const int64_t step = progress_.step;
  with_.comm.set_activity(fmt::format("the validation after step {}", step));
  LauncherPause::allow(with_.recipe.run.timeout.seconds + (2 * progress_.validation_seconds));
  progress_.validation_pending = true;
  progress_.validation =
      validate(with_.recipe, with_.data, with_.engine.runner(), with_.comm, step);
  attempt_together(with_.comm, [&] { check_followed_metrics(); });
  progress_.validation_pending = false;
  with_.reporter.validated(step, progress_.validation);
  if (with_.folder != nullptr && fault_.empty()) {
    const auto samples_of = [&](int64_t count) { return fixed_samples(with_.data, count); };
    fault_ = attempt(with_.comm, [&] {
      with_.reporter.save_samples(
          render_samples(with_.recipe, with_.engine.runner(), step, samples_of));
    });
  }
  progress_.validation_seconds = watch.seconds();
  // Not after a run's last step alone: extending the run would then differ from never stopping.
  if (divides(with_.recipe.validation.every, step)) follow_plateaus();
  return follow_best();
}

void TrainingLoop::check_followed_metrics() const {
  const auto check = [&](const std::string& where, const std::string& metric) {
    if (progress_.validation.contains(metric)) return;
    std::vector<std::string> names;
    for (const auto& [name, value] : progress_.validation) names.push_back(name);
    const std::string lack =
        fmt::format("{}: validation has no {}; {}", where, metric, suggest(metric, names));
    if (!metrics_can_change(with_.recipe)) throw InputError(lack);
    log::warning("{}", lack);
  };
  if (const auto& best = with_.recipe.checkpoint.best) check("checkpoint.best", best->metric);
  for (const PhaseSpec& phase : with_.recipe.phases) {
    const auto metric = phase.schedule ? phase.schedule->metric() : std::nullopt;
    if (metric && progress_.step > phase.condition.after) check(phase.where + ".schedule", *metric);
  }
}

bool TrainingLoop::follow_best() {
  const auto& wanted = with_.recipe.checkpoint.best;
  if (!wanted) return false;
  const auto found = progress_.validation.find(wanted->metric);
  if (found == progress_.validation.end() || !std::isfinite(found->second)) return false;
  const double value = found->second;
  auto& best = progress_.best;
  if (best && (wanted->metric != best->metric || wanted->mode != best->mode)) {
    progress_.former_bests.insert(best->step);
  } else if (best && (wanted->mode == "min" ? value >= best->value : value <= best->value)) {
    return false;
  }
  best = {wanted->metric, wanted->mode, progress_.step, value};
  return true;
}

void TrainingLoop::follow_plateaus() {
  for (const PhaseSpec& phase : with_.recipe.phases) {
    const auto metric = phase.schedule ? phase.schedule->metric() : std::nullopt;
    if (!metric || progress_.step <= phase.condition.after) continue;
    const auto found = progress_.validation.find(*metric);
    if (found == progress_.validation.end()) continue;
    // Rank 0's value decides for all.
    const double value =
        std::strtod(with_.comm.broadcast(fmt::format("{}", found->second)).c_str(), nullptr);
    PlateauState& state = progress_.plateaus[phase.name];
    const double before = state.factor;
    phase.schedule->follow(value, state);
    if (state.factor == before) continue;
    log::info("{} has stopped improving: phase {} goes on at {:.3g} of its rate", *metric,
              phase.name, state.factor);
    with_.reporter.event(progress_.step, "plateau",
                         {{"phase", phase.name}, {"factor", state.factor}});
  }
}

void TrainingLoop::end_as_diverged(const Skip& last) {
  if (profile_) profile_->finish(progress_.step);
  if (const std::string failure = checkpointer_.wait(); !failure.empty())
    log::warning("{}", failure);
  const std::optional<int64_t> saved = checkpointer_.saved_step();
  with_.reporter.event(progress_.step, "diverged", {{"phase", last.phase}});
  with_.comm.barrier();
  throw Error(
      fmt::format("the run diverged: phase {} skipped {} updates in a row (run.max_skips), up to "
                  "step {}. {}. To see why: lockstep replay {} --step {}",
                  last.phase, last.in_a_row, last.step,
                  saved ? fmt::format("The checkpoint of step {} is intact", *saved)
                        : "It has no checkpoint yet",
                  with_.run.string(), last.step),
      ExitCode::kDiverged);
}

std::string TrainingLoop::agree_to_stop() {
  if (with_.folder != nullptr) with_.folder->check_held();
  // However near the deadline is, a try makes one step.
  const double step_seconds = step_seconds_.value_or(-INFINITY);
  // Twice a save, since one may still be under way, and twice a step, since steps vary.
  const double validation = validation_due(progress_.step + 1) ? progress_.validation_seconds : 0;
  constexpr double kExitSeconds = 0.5;
  const double reserve =
      (2 * (progress_.save_seconds + step_seconds)) + (1.2 * validation) + kExitSeconds;
  const bool overdue =
      !since_flush_ || since_flush_->seconds() + step_seconds > kMostPendingSeconds;

  // Three flags, and then this rank's fault or else its reason to stop.
  enum Flag : uint8_t { kOverdue, kSaveFailed, kFault, kFlags };
  std::string mine(kFlags, '0');
  mine[kOverdue] = overdue ? '1' : '0';
  mine[kSaveFailed] = checkpointer_.has_failed() ? '1' : '0';
  mine[kFault] = fault_.empty() ? '0' : '1';
  const std::vector<std::string> all =
      with_.comm.all_gather(mine + (fault_.empty() ? watcher_.reason(reserve) : fault_));
  overdue_ = all[0][kOverdue] == '1';
  std::string reason;
  for (const std::string& theirs : all) {
    if (theirs[kFault] == '1') throw SharedFault(theirs.substr(kFlags));
    if (reason.empty()) reason = theirs.substr(kFlags);
  }
  if (all[0][kSaveFailed] == '1') {
    flush();
    checkpointer_.finish();
  }
  return reason;
}

void TrainingLoop::save_last_step() {
  LauncherPause::allow(with_.recipe.run.timeout.seconds);
  flush();
  const int64_t step = progress_.step;
  with_.comm.set_activity(fmt::format("the save after step {}", step));
  if (with_.recipe.run.check_replicas_every > 0 && checkpointer_.saved_step() != step)
    with_.engine.check_replicas();
  checkpointer_.start();
  checkpointer_.finish();
  if (profile_) profile_->finish(step);
}

ExitCode TrainingLoop::finish(const std::string& reason) {
  save_last_step();
  // No rank exits before the checkpoint is durable.
  for (const std::string& fault : with_.comm.all_gather(
           fault_.empty() ? attempt(with_.comm, [&] { with_.reporter.check_writes(); }) : fault_)) {
    if (!fault.empty()) throw SharedFault(fault);
  }
  const int64_t step = progress_.step;
  if (reason.empty()) {
    with_.reporter.event(step, "finish");
    log::info("Finished at step {}: {}", step, checkpoint_folder(with_.run, step).string());
  } else {
    with_.reporter.event(step, "stop", {{"reason", reason}});
    log::info("Stopped after step {} ({}). Run the command again to go on.", step, reason);
  }
  return reason.empty() ? ExitCode::kFinished : ExitCode::kContinue;
}

}  // namespace lockstep
