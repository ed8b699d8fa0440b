#include "train/checkpointer.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/log.h"
#include "core/status_lines.h"
#include "core/text.h"
#include "train/save_interval.h"

namespace lockstep {
namespace {

constexpr int kSaveAttempts = 4;

// Until a save has been timed, the disk is taken for a slow one.
double guess_save_seconds(const Engine& engine) {
  constexpr double kBytesASecond = 50e6;
  double bytes = 0;
  for (const auto& [file, tensors] : engine.state_files()) {
    for (const auto& [name, tensor] : tensors) bytes += static_cast<double>(tensor.nbytes());
  }
  return bytes / kBytesASecond;
}

}  // namespace

Checkpointer::Checkpointer(const Recipe& recipe, Engine& engine, Communicator& comm,
                           Reporter& reporter, const RunFolder* folder, bool saved)
    : options_(recipe.checkpoint),
      engine_(engine),
      progress_(engine.progress()),
      comm_(comm),
      reporter_(reporter),
      folder_(folder),
      first_step_(progress_.step) {
  if (saved) started_ = durable_ = {progress_.step, progress_.best};
  if (progress_.save_seconds == 0) progress_.save_seconds = guess_save_seconds(engine);
  for (const PhaseSpec& phase : recipe.phases) {
    if (const auto step = phase.schedule ? phase.schedule->steps_before_cooldown() : std::nullopt)
      cooldowns_.insert(*step);
  }
  // A rescue, or a run of another length, has saved this step without knowing to keep it.
  if (saved && cooldowns_.contains(progress_.step)) progress_.kept_steps.insert(progress_.step);
  if (folder == nullptr) return;
  history_ = read_goodput(folder->path(), std::nullopt).value_or(Goodput());
  milestones_ = milestones_of(folder->path());
  saver_.emplace(*folder, to_toml(recipe.tree));
}

bool Checkpointer::is_milestone(int64_t step) const {
  return (options_.keep_every > 0 && step % options_.keep_every == 0) || cooldowns_.contains(step);
}

bool Checkpointer::is_overdue() const {
  const std::optional<double>& stated = options_.interval.seconds;
  if (!saver_ || (!stated && options_.every == 0)) return false;
  return since_save_.seconds() >
         stated.value_or(best_save_interval(
             progress_.save_seconds, history_.wall() + since_start_.seconds(), history_.restarts));
}

void Checkpointer::start() {
  if (started_.step != progress_.step) finish();
  if (started_.step != progress_.step) launch();
}

void Checkpointer::launch() {
  started_ = {progress_.step, progress_.best};
  since_save_ = {};
  if (cooldowns_.contains(progress_.step)) progress_.kept_steps.insert(progress_.step);
  if ((progress_.best && progress_.best->step == progress_.step) || is_milestone(progress_.step))
    last_kept_for_good_ = progress_.step;
  const Engine::StateFiles files = engine_.gather_state_files();
  if (!saver_) return;
  Retention retention{options_.keep, options_.keep_every, std::nullopt, milestones_};
  if (progress_.best) retention.best = progress_.best->step;
  retention.kept.insert(progress_.kept_steps.begin(), progress_.kept_steps.end());
  // A failed audit takes the run back to the newest checkpoint that an earlier one vouches for.
  if (progress_.audited && *progress_.audited < progress_.step) {
    const std::vector<int64_t> steps = checkpoint_steps(folder_->path());
    const auto doubted = std::ranges::upper_bound(steps, *progress_.audited);
    if (doubted != steps.begin()) retention.kept.insert(*std::prev(doubted));
  }
  saver_->start(files, progress_, retention);
}

bool Checkpointer::has_failed() {
  collect(false);
  return !failure_.empty();
}

void Checkpointer::finish() {
  for (int attempt = 1;; ++attempt) {
    const std::string failure = wait();
    if (failure.empty()) return;
    if (attempt == kSaveAttempts) fail("{}", failure);
    const int seconds = 1 << (attempt - 1);
    log::warning("{}; saving step {} in {}s", failure, progress_.step, seconds);
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
    launch();
  }
}

std::string Checkpointer::wait() {
  collect(true);
  std::string failure = comm_.broadcast(std::exchange(failure_, ""));
  if (failure.empty()) {
    durable_ = started_;
    return failure;
  }
  // The weights of a best step that was not saved are gone, so the last saved best stands.
  if (progress_.best && progress_.best->step == started_.step && started_.step != progress_.step)
    progress_.best = durable_.best;
  started_ = durable_;
  return failure;
}

void Checkpointer::amend() {
  started_.best = durable_.best = progress_.best;
  if (folder_ != nullptr) folder_->amend_checkpoint(progress_);
}

void Checkpointer::collect(bool wait) {
  std::optional<Saver::Saved> saved;
  try {
    if (saver_) saved = saver_->collect(wait);
  } catch (const InputError&) {
    throw;  // Another job has taken the folder.
  } catch (const Error& error) {
    failure_ = error.what();
  }
  if (!saved) return;
  progress_.save_seconds = saved->write_seconds;
  tell_supervisor("step", std::to_string(saved->step));
  log::info("Saved step {} ({} in {})", saved->step,
            format_bytes(static_cast<double>(saved->bytes)), format_duration(saved->write_seconds));
  reporter_.event(progress_.step, "checkpoint",
                  {{"of_step", saved->step},
                   {"bytes", static_cast<int64_t>(saved->bytes)},
                   {"write_seconds", saved->write_seconds},
                   {"stall_seconds", saved->stall_seconds}});
}

}  // namespace lockstep
