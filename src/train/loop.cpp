#include "train/loop.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "loader/loader.h"
#include "recipe/run_length.h"
#include "train/audits.h"

namespace lockstep {
namespace {

constexpr int64_t kMostPendingSteps = 100;
constexpr double kMostPendingSeconds = 10;

bool divides(int64_t period, int64_t step) {
  return period > 0 && step % period == 0;
}

std::optional<double> seconds_of(const std::optional<Duration>& duration) {
  return duration ? std::optional(duration->seconds) : std::nullopt;
}

// Each rank tells the others this before every step. Only rank 0's chores and save are heeded.
struct RankStatus {
  Chores chores;
  bool save_failed = false;
  RankFault fault;
  std::string stop_reason;
  std::vector<std::string> bad_blocks;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RankStatus, chores, save_failed, fault, stop_reason, bad_blocks)
};

}  // namespace

TrainingLoop::TrainingLoop(const Recipe& recipe, const Dataset& data, Communicator& comm,
                           Engine& engine, Reporter& reporter, LoopOptions options)
    : recipe_(recipe),
      data_(data),
      comm_(comm),
      engine_(engine),
      reporter_(reporter),
      options_(std::move(options)),
      progress_(engine_.progress()),
      watcher_(options_.run, seconds_of(recipe_.run.time_limit), options_.folder != nullptr),
      goodput_(options_.folder != nullptr ? options_.run : fs::path(), progress_.step,
               options_.began),
      checkpointer_(recipe_, engine_, comm_, reporter_, options_.folder, options_.saved),
      rescue_(recipe_, engine_, comm_, options_.folder),
      stragglers_(comm_, reporter_, engine_.own_micro_batches().size()) {
  if (options_.profiled) profile_.emplace(*options_.profiled, options_.run, comm_);
  if (options_.folder != nullptr) reporter_.begin(options_.run, progress_.last_reported());
}

ExitCode TrainingLoop::run(std::optional<int64_t> stop_at) {
  try {
    std::string reason;
    try {
      reason = run_steps(stop_at);
    } catch (const SharedFault& fault) {
      if (progress_.step > 0) save_last_step();
      rescue_.close();
      if (fault.code() != ExitCode::kFailed) goodput_.end(progress_.step);
      reporter_.event(progress_.step, "fault", {{"cause", std::string(fault.what())}});
      comm_.barrier();
      throw;
    }
    return finish(reason);
  } catch (const std::exception& error) {
    rescue_.attempt(checkpointer_, 10 + (3 * progress_.save_seconds));
    if (comm_.failure().value_or(exit_code_of(error)) != ExitCode::kFailed) rescue_.close();
    throw;
  }
}

// A launcher ends the ranks soon after one is lost, and they may hold it up for only a few times as
// long as their present work and a save should take.
void TrainingLoop::allow_for(double expected_seconds) {
  constexpr double kSlackSeconds = 10;
  const double seconds = kSlackSeconds + (3 * (expected_seconds + progress_.save_seconds));
  LauncherPause::allow(seconds);
  comm_.set_grace(step_seconds_ ? seconds : 0);  // Before a first step there is nothing to save.
}

void TrainingLoop::catch_up() {
  if (progress_.step > 0) {  // A new run must not depend on the folder that it began from.
    checkpointer_.start();
    checkpointer_.finish();
  }
  if (std::exchange(progress_.unreported, false) && line_due(progress_.step))
    reporter_.log_rescued_step(progress_);
  if (std::exchange(progress_.validation_pending, false)) {
    if (validation_due(progress_.step)) run_validation();
    checkpointer_.amend();
  }
}

std::string TrainingLoop::run_steps(std::optional<int64_t> stop_at) {
  catch_up();
  DataLoader loader(data_, engine_.loader_plan(options_.loader_threads));
  while (progress_.step < recipe_.run.steps && !has_stopped_early(recipe_.tree, progress_)) {
    if (stop_at && progress_.step >= *stop_at) return "--stop-at";
    if (profile_) profile_->between_steps(progress_.step);
    if (std::string reason = advance(loader); !reason.empty()) return reason;
    after_step();
  }
  return "";
}

std::string TrainingLoop::advance(DataLoader& loader) {
  const std::string name = fmt::format("step {}", progress_.step + 1);
  comm_.set_activity(name);
  RECORD_USER_SCOPE(name);
  allow_for(step_seconds_.value_or(0));
  const Stopwatch watch;
  const double waited = comm_.seconds_waiting();
  // Loading precedes `agree_to_stop`, so that all ranks learn of one that cannot read its samples.
  std::vector<MicroBatch> batches;
  if (!fault_.failed()) {
    RECORD_USER_SCOPE("wait for data");
    fault_ = capture_fault(comm_, [&] {
      reporter_.check_writes();
      batches = loader.next();
    });
  }
  const double loading = watch.seconds();
  if (std::string reason = agree_to_stop(batches); !reason.empty()) return reason;

  engine_.advance(batches, checkpointer_.saver());
  rescue_.step_done(line_due(progress_.step) || validation_due(progress_.step));
  progress_.validation.clear();
  step_seconds_ = watch.seconds();
  times_ += {*step_seconds_, loading, comm_.seconds_waiting() - waited};
  goodput_.step_done(progress_.step);
  return "";
}

void TrainingLoop::after_step() {
  const CheckpointOptions& keeping = recipe_.checkpoint;
  const int64_t step = progress_.step;
  if (engine_.awaits_verdict()) judge_audit();
  if (flush_due(step)) flush();
  if (chores_.compare_ranks) stragglers_.review(step);
  const bool best = validation_due(step) && run_validation();
  const int64_t period = recipe_.run.check_replicas_every;
  const bool first_of_python = recipe_.uses_python && step == recipe_.run.first_step + 1;
  if (divides(period, step) || (period > 0 && first_of_python)) check_replicas(first_of_python);
  // While updates are being skipped, new checkpoints would only push out the last good ones.
  const bool regular =
      (divides(keeping.every, step) || chores_.save) && progress_.skips_in_a_row.empty();
  if (!regular && !best && !checkpointer_.is_milestone(step)) return;
  allow_for(0);
  const auto timer = goodput_.time(GoodputLog::Work::kSaving);
  checkpointer_.start();
}

void TrainingLoop::judge_audit() {
  rescue_.doubt(true);
  const AuditVerdict verdict = engine_.judge_audit();
  if (verdict.kind == AuditVerdict::Kind::kClean) return rescue_.doubt(false);
  if (const std::string failure = checkpointer_.wait(); !failure.empty())
    log::warning("{}", failure);
  end_after_failed_audit(verdict, progress_, options_.folder, comm_, reporter_);
}

void TrainingLoop::check_replicas(bool first_step) {
  rescue_.doubt(true);
  engine_.check_replicas(first_step);
  rescue_.doubt(false);
}

bool TrainingLoop::line_due(int64_t step) const {
  return divides(recipe_.log.every, step) || step == recipe_.run.steps;
}

// Note [flushing]. Steps leave their metrics and skips on the device, so the host runs ahead of it.
// They are read when something is to be logged or saved, and often enough to notice a divergence.
bool TrainingLoop::flush_due(int64_t step) const {
  return chores_.flush || chores_.save || chores_.compare_ranks ||
         engine_.pending_steps() >= kMostPendingSteps || divides(recipe_.log.every, step) ||
         validation_due(step) || divides(recipe_.checkpoint.every, step) ||
         checkpointer_.is_milestone(step);
}

void TrainingLoop::flush() {
  if (engine_.pending_steps() == 0) return;
  const Stopwatch watch;
  const double waited = comm_.seconds_waiting();
  StepResult result = engine_.flush();
  rescue_.flushed(result);
  times_.seconds += watch.seconds();
  times_.waiting_for_ranks += comm_.seconds_waiting() - waited;
  stragglers_.add(times_, result.device_seconds);
  since_flush_.emplace();
  const auto fatal = std::ranges::find_if(
      result.skips, [&](const Skip& skip) { return skip.in_a_row >= recipe_.run.max_skips; });
  const bool diverged = fatal != result.skips.end();
  if (diverged) result.skips.erase(fatal + 1, result.skips.end());
  reporter_.steps_done(progress_, result, std::exchange(times_, {}));
  if (diverged) end_as_diverged(result.skips.back());
}

void TrainingLoop::end_as_diverged(const Skip& last) {
  if (profile_) profile_->finish(progress_.step);
  if (const std::string failure = checkpointer_.wait(); !failure.empty())
    log::warning("{}", failure);
  const std::optional<int64_t> saved = checkpointer_.saved_step();
  goodput_.end(progress_.step);
  reporter_.event(progress_.step, "diverged", {{"phase", last.phase}});
  comm_.barrier();
  throw Error(
      fmt::format("the run diverged: phase {} skipped {} updates in a row (run.max_skips), up to "
                  "step {}. {}. To see why: lockstep replay {} --step {}",
                  last.phase, last.in_a_row, last.step,
                  saved ? fmt::format("The checkpoint of step {} is intact", *saved)
                        : "It has no checkpoint yet",
                  options_.run.string(), last.step),
      ExitCode::kDiverged);
}

std::string TrainingLoop::agree_to_stop(const std::vector<MicroBatch>& batches) {
  if (options_.folder != nullptr) options_.folder->check_held();
  // However near the deadline is, each job makes one step.
  const double step_seconds = step_seconds_.value_or(-INFINITY);
  // Time is reserved for two saves, since one may be under way, and two steps, since steps vary.
  const double validation = validation_due(progress_.step + 1) ? progress_.validation_seconds : 0;
  constexpr double kExitSeconds = 0.5;
  const double reserve =
      (2 * (progress_.save_seconds + step_seconds)) + (1.2 * validation) + kExitSeconds;
  const bool overdue =
      !since_flush_ || since_flush_->seconds() + step_seconds > kMostPendingSeconds;

  RankStatus mine{{overdue, checkpointer_.is_overdue(), stragglers_.is_due()},
                  checkpointer_.has_failed(),
                  fault_,
                  fault_.failed() ? "" : watcher_.reason(reserve)};
  for (const MicroBatch& batch : batches)
    mine.bad_blocks.insert(mine.bad_blocks.end(), batch.bad_blocks.begin(), batch.bad_blocks.end());
  const std::vector<RankStatus> all = comm_.all_gather(mine);
  rescue_.reported();
  chores_ = all[0].chores;
  std::string reason;
  for (const RankStatus& theirs : all) {
    if (theirs.fault.failed()) throw SharedFault(theirs.fault);
    count_bad_blocks(theirs.bad_blocks);
    if (reason.empty()) reason = theirs.stop_reason;
  }
  if (all[0].save_failed) {
    flush();
    checkpointer_.finish();
  }
  return reason;
}

void TrainingLoop::count_bad_blocks(const std::vector<std::string>& blocks) {
  for (const std::string& place : blocks) {
    const std::string block = printable(place);
    if (progress_.bad_blocks.contains(block)) continue;
    if (std::ssize(progress_.bad_blocks) >= recipe_.run.max_bad_blocks) {
      throw SharedFault(
          {fmt::format("{} is damaged, and the run has met {} such before (run.max_bad_blocks); "
                       "restore the shards that `lockstep inspect STORE --verify` names",
                       block, progress_.bad_blocks.size()),
           ExitCode::kBadInput});
    }
    progress_.bad_blocks.insert(block);
    log::warning("{} is damaged, and other items stand in for those in it; restore that shard",
                 block);
    reporter_.event(progress_.step, "bad_block", {{"block", block}});
  }
}

void TrainingLoop::save_last_step() {
  LauncherPause::allow(recipe_.run.timeout.seconds);
  flush();
  const auto timer = goodput_.time(GoodputLog::Work::kSaving);
  const int64_t step = progress_.step;
  comm_.set_activity(fmt::format("the save after step {}", step));
  if (recipe_.run.check_replicas_every > 0 && checkpointer_.saved_step() != step)
    check_replicas(false);
  checkpointer_.start();
  checkpointer_.finish();
  if (profile_) profile_->finish(step);
}

ExitCode TrainingLoop::finish(const std::string& reason) {
  save_last_step();
  if (!fault_.failed()) fault_ = capture_fault(comm_, [&] { reporter_.check_writes(); });
  throw_if_any_failed(comm_, fault_);  // No rank exits before the checkpoint is durable.
  const int64_t step = progress_.step;
  rescue_.close();
  goodput_.end(step);
  if (reason.empty() && has_stopped_early(recipe_.tree, progress_)) {
    report_early_stop();
  } else if (reason.empty()) {
    reporter_.event(step, "finish");
    log::info("Finished at step {}: {}", step, checkpoint_folder(options_.run, step).string());
  } else {
    reporter_.event(step, "stop", {{"reason", reason}});
    log::info("Stopped after step {} ({}). Run the command again to go on.", step, reason);
  }
  return reason.empty() ? ExitCode::kFinished : ExitCode::kContinue;
}

}  // namespace lockstep
