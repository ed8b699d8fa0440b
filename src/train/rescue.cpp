#include "train/rescue.h"

#include <algorithm>
#include <thread>

#include "core/log.h"
#include "core/status_lines.h"
#include "core/tensor/safetensors.h"
#include "device/stream_timer.h"
#include "run/stop.h"

namespace lockstep {
namespace {

// The line that a resume writes for a rescued step has only its means to go by.
void keep_rates(const StepResult& result, Progress& progress) {
  for (const auto& [name, rate] : result.rates) progress.unlogged[name] = {rate, 1};
}

}  // namespace

Rescue::Rescue(const Recipe& recipe, Engine& engine, Communicator& comm, const RunFolder* folder)
    : engine_(engine), comm_(comm), run_(folder) {
  if (comm.size() == 1 || recipe.run.shard_optimizer) return;
  folder_.emplace(comm.broadcast(
      folder != nullptr ? RescueFolder::make(*folder, to_toml(recipe.tree)).string() : ""));
}

void Rescue::close() noexcept {
  if (!folder_ || run_ == nullptr) return;
  try {
    RescueFolder::remove_all(run_->path());
  } catch (const std::exception&) {
    return;  // The next job removes it.
  }
}

void Rescue::flushed(const StepResult& result) {
  has_unreported_skips_ = has_unreported_skips_ || !result.skips.empty();
  if (!folder_ || !owes_report_) return;
  before_report_ = engine_.progress();
  keep_rates(result, *before_report_);
}

void Rescue::reported() {
  owes_report_ = has_unreported_skips_ = false;
  before_report_.reset();
}

std::optional<Progress> Rescue::progress_to_save(double seconds) {
  // A device that waits in a collective with the lost rank has not made its host's last update.
  if (doubted_ || has_unreported_skips_ || !engine_.abandon_step() ||
      !finishes_within(comm_.device(), seconds))
    return std::nullopt;
  if (!before_report_) {
    const std::optional<StepResult> result = engine_.flush_alone();
    if (!result) return std::nullopt;
    before_report_ = engine_.progress();
    if (owes_report_) keep_rates(*result, *before_report_);
  }
  Progress& progress = *before_report_;
  if (!progress.skips_in_a_row.empty()) return std::nullopt;
  progress.unreported = progress.validation_pending = owes_report_;
  return progress;
}

void Rescue::save(Checkpointer& checkpointer, double seconds) {
  const std::optional<Progress> progress = progress_to_save(seconds / 3);
  if (!progress) return;
  // Rank 0 goes first, since it leaves frozen weights out.
  std::this_thread::sleep_for(std::chrono::milliseconds(20) * std::min(comm_.rank(), 3));
  checkpointer.wait_alone();
  if (progress->step == checkpointer.first_step() || folder_->has_checkpoint(progress->step))
    return;
  // Going on from a later step would lose a best step or a milestone that was still being written.
  const std::optional<int64_t> needed = checkpointer.last_kept_for_good();
  for (const Stopwatch watch;
       needed && *needed < progress->step && !folder_->has_checkpoint(*needed);) {
    if (watch.seconds() > std::min(seconds / 3, 2 * progress->save_seconds)) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  const bool saved = folder_->save(*progress, [&](Checkpoint& checkpoint) {
    if (run_ != nullptr) run_->metrics().sync();
    for (const auto& [file, tensors] : engine_.state_files()) {
      const WrittenFile written =
          write_safetensors(checkpoint.folder / file, tensors, {{"format", "pt"}});
      checkpoint.files[file] = {written.bytes, written.checksum};
    }
  });
  if (!saved) return;
  tell_supervisor("step", std::to_string(progress->step));
  log::set_quiet(false);
  log::info("Rank {} has saved step {}, the last that it finished", comm_.rank(), progress->step);
}

void Rescue::attempt(Checkpointer& checkpointer, double seconds) noexcept {
  // After bad input or a divergence, the state is not one to go on from.
  if (!folder_ || comm_.failure() != ExitCode::kFailed) return;
  LauncherPause::allow(seconds);
  try {
    try {
      save(checkpointer, seconds);
    } catch (const std::exception& error) {
      log::set_quiet(false);
      log::warning("rank {} could not save its last step: {}", comm_.rank(), message_of(error));
    }
    // The launcher may end every rank once one has left.
    std::this_thread::sleep_for(std::chrono::milliseconds(comm_.size() > 2 ? 80 : 0));
    folder_->await_others(seconds);
  } catch (const std::exception&) {
    return;  // The job's own failure is the one to report.
  }
}

}  // namespace lockstep
