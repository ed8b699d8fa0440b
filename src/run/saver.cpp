#include "run/saver.h"

#include <c10/util/ScopeExit.h>

#include <thread>

#include "core/log.h"
#include "core/tensor/safetensors.h"
#include "run/clock.h"

namespace lockstep {
namespace {

constexpr int kWriteAttempts = 4;
constexpr double kFirstPauseSeconds = 0.5;

}  // namespace

void Saver::start(const std::map<std::string, NamedTensors>& files, const Progress& progress,
                  const Retention& retention) {
  const Stopwatch watch;
  downloaded_.clear();
  std::vector<at::Tensor> on_device;
  for (const auto& [file, tensors] : files) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.is_cpu()) {
        unwritten_[{file, name}] = tensor;
      } else {
        downloaded_[{file, name}] = on_device.size();
        on_device.push_back(tensor);
      }
    }
  }
  download_.emplace(std::move(on_device));
  copied_ = false;
  writing_ = std::async(std::launch::async, &Saver::write, this, files,
                        Checkpoint{{}, progress, {}}, retention);
  stall_seconds_ = watch.seconds();
}

void Saver::protect() {
  if (copied_) return;
  const Stopwatch watch;
  download_->release_sources();
  const std::scoped_lock lock(mutex_);
  for (auto& [key, tensor] : unwritten_) tensor = tensor.detach().clone();
  taken_is_stale_ = !taken_.empty();
  copied_ = true;
  stall_seconds_ += watch.seconds();
}

// A tensor is copied under the lock and written outside it, so `protect` never waits for the disk.
at::Tensor Saver::take(const std::string& file, const std::string& name) {
  if (const auto found = downloaded_.find({file, name}); found != downloaded_.end()) {
    return download_->wait()[found->second];
  }
  const std::scoped_lock lock(mutex_);
  const at::Tensor& tensor = taken_.insert(unwritten_.extract({file, name})).position->second;
  return copied_ ? tensor : tensor.detach().clone();
}

// Puts back the tensors of a file that failed, and tells whether they still have the saved values.
bool Saver::rewind_file() {
  const std::scoped_lock lock(mutex_);
  unwritten_.merge(taken_);
  return !taken_is_stale_;
}

void Saver::write_remaining(const std::map<std::string, NamedTensors>& files,
                            Checkpoint& checkpoint) {
  if (checkpoint.folder.empty()) checkpoint.folder = folder_.stage_checkpoint();
  for (const auto& entry : files) {
    const std::string& file = entry.first;
    if (checkpoint.has(file)) continue;
    const WrittenFile written =
        write_safetensors(checkpoint.folder / file, entry.second, {{"format", "pt"}},
                          [&](const std::string& name) { return take(file, name); });
    checkpoint.files[file] = {written.bytes, written.checksum};
    decltype(taken_) copies;  // They are freed outside the lock.
    const std::scoped_lock lock(mutex_);
    copies.swap(taken_);
    taken_is_stale_ = false;
  }
}

Saver::Saved Saver::write(const std::map<std::string, NamedTensors>& files, Checkpoint checkpoint,
                          const Retention& retention) {
  const Stopwatch watch;
  Saved saved{checkpoint.progress.step};
  for (int attempt = 1;; ++attempt) {
    try {
      folder_.check_held();
      write_remaining(files, checkpoint);
      checkpoint.progress.save_seconds = watch.seconds();
      folder_.publish_checkpoint(checkpoint, recipe_, retention);
      break;
    } catch (const std::exception& error) {
      folder_.check_held();  // Otherwise the staging folder is another job's now.
      if (attempt == kWriteAttempts || !rewind_file()) {
        std::error_code ignored;
        if (!checkpoint.folder.empty()) fs::remove_all(checkpoint.folder, ignored);
        fail("the checkpoint of step {} was not saved, and earlier ones are intact: {}", saved.step,
             message_of(error));
      }
      const double seconds = kFirstPauseSeconds * (1 << (attempt - 1));
      log::warning("{}; saving step {} again in {}s", message_of(error), saved.step, seconds);
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    }
  }
  for (const auto& [name, file] : checkpoint.files) saved.bytes += file.bytes;
  saved.write_seconds = watch.seconds();
  return saved;
}

std::optional<Saver::Saved> Saver::collect(bool wait) {
  if (!writing_.valid()) return std::nullopt;
  if (!wait && writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    return std::nullopt;
  const auto free_copies = c10::make_scope_exit([&] {
    download_->release_sources();  // A failed write may not have waited for them.
    download_.reset();
    unwritten_.clear();
    taken_.clear();
    taken_is_stale_ = false;
    copied_ = true;
  });
  Saved saved = writing_.get();
  saved.stall_seconds = stall_seconds_;
  return saved;
}

}  // namespace lockstep
