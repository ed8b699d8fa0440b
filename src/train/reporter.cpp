#include "train/reporter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "engine/machine.h"
#include "engine/shared_fault.h"
#include "run/folder.h"

namespace lockstep {

void check_trackers(const Recipe& recipe, Communicator& comm) {
  const std::vector<std::string> trackers = recipe.log.live_trackers();
  if (trackers.empty()) return;
  const auto check = [&] {
    if (comm.rank() == 0) check_tracker_clients(trackers);
  };
  throw_if_any_failed(comm, capture_fault(comm, check));
}

void Reporter::begin(const fs::path& run, int64_t step) {
  run_ = run;
  board_.emplace(run, step);
  if (const auto trackers = recipe_.log.live_trackers(); !trackers.empty())
    follower_.emplace(run, trackers);
}

void Reporter::record(const std::string& kind, int64_t step, const MetricFields& fields) {
  try {
    if (file_ != nullptr) file_->append(kind, step, fields);
  } catch (const Error&) {
    if (!failed_write_) failed_write_ = std::current_exception();
  }
  if (board_ && kind != "event") board_->add_metrics(step, fields);
  if (follower_) follower_->relay_messages();
}

void Reporter::check_writes() const {
  if (failed_write_) std::rethrow_exception(failed_write_);
}

void Reporter::steps_done(Progress& progress, const StepResult& result, const StepTimes& times) {
  steps_ += result.steps;
  steps_since_shown_ += result.steps;
  times_ += times;
  for (const auto& [name, rate] : result.rates) rates_[name] = rate;
  for (const Skip& skip : result.skips) report_skip(skip);

  const bool last = progress.step == recipe_.run.steps;
  const bool due = last || progress.step % recipe_.log.every == 0;
  // Progress is shown often enough to prove a slow run alive, without flooding a batch log.
  const double pause = std::clamp(since_start_.seconds() / 20, 1.0, 60.0);
  if (last || !since_shown_ || since_shown_->seconds() > (due ? pause : std::max(pause, 15.0)))
    show_progress(progress);
  if (!due) return;

  MetricFields fields = take_means(progress);
  fields.insert(fields.end(), rates_.begin(), rates_.end());
  for (auto& field : gather_speed()) fields.push_back(std::move(field));
  record("train", progress.step, fields);
  rates_.clear();
  times_ = {};
  steps_ = 0;
}

void Reporter::log_rescued_step(Progress& progress) {
  if (progress.unlogged.contains("loss")) record("train", progress.step, take_means(progress));
  progress.unlogged.clear();
}

MetricFields Reporter::take_means(Progress& progress) {
  MetricFields fields = {{"loss", progress.unlogged.at("loss").value()}};
  for (const auto& [name, mean] : progress.unlogged) {
    if (name != "loss") fields.emplace_back(name, mean.value());
    if (name.ends_with("_non_finite") && mean.value() > 0 && warned_.insert(name).second) {
      log::warning(
          "step {}: {:.4g} values a micro-batch were not finite and counted as 0; "
          "metrics.jsonl follows this as {}",
          progress.step, mean.value(), name);
    }
  }
  progress.unlogged.clear();
  return fields;
}

MetricFields Reporter::gather_speed() const {
  const auto all = comm_.all_gather(std::pair(times_, peak_memory(comm_.device())));
  StepTimes sum;
  int64_t most_memory = 0;
  for (const auto& [times, memory] : all) {
    sum += times;
    most_memory = std::max(most_memory, memory);
  }
  // The slowest rank is the one that the others wait for.
  const auto slowest = std::ranges::min_element(
      all, {}, [](const auto& rank) { return rank.first.waiting_for_ranks; });
  return {{"samples_per_second", static_cast<double>(steps_ * recipe_.run.batch) / times_.seconds},
          {"peak_memory", most_memory},
          {"slowest_rank", int64_t{slowest - all.begin()}},
          {"data_wait", sum.waiting_for_data / sum.seconds},
          {"rank_wait", sum.waiting_for_ranks / sum.seconds}};
}

void Reporter::show_progress(const Progress& progress) {
  // Only the latest steps are timed, since the pace changes when a condition starts to hold.
  const double seconds_a_step = since_shown_.value_or(since_start_).seconds() /
                                static_cast<double>(std::exchange(steps_since_shown_, 0));
  since_shown_.emplace();
  std::string losses;
  for (const PhaseSpec& phase : recipe_.phases) {
    const auto total = progress.unlogged.find(phase.name + "/loss");
    if (total != progress.unlogged.end())
      losses += fmt::format("  {} {:.4f}", phase.name, total->second.value());
  }
  if (losses.empty()) losses = fmt::format("  loss {:.4f}", progress.unlogged.at("loss").value());
  log::progress(fmt::format(
      "step {}/{}{}  {:.1f} samples/s  {} left", progress.step, recipe_.run.steps, losses,
      static_cast<double>(steps_ * recipe_.run.batch) / times_.seconds,
      format_duration(seconds_a_step * static_cast<double>(recipe_.run.steps - progress.step))));
}

void Reporter::report_skip(const Skip& skip) {
  constexpr size_t kItemsShown = 16;
  log::warning(
      "step {}: all ranks skipped the update of phase {}: {}. Its items: {}{}", skip.step,
      skip.phase, skip.cause,
      fmt::join(std::span(skip.items).first(std::min(skip.items.size(), kItemsShown)), ", "),
      skip.items.size() > kItemsShown ? ", ... (all are in metrics.jsonl)" : "");
  event(skip.step, "skip", {{"phase", skip.phase}, {"cause", skip.cause}, {"items", skip.items}});
}

void Reporter::validated(int64_t step, const std::map<std::string, double>& metrics) {
  if (file_ == nullptr || metrics.empty()) return;
  record("validation", step, {metrics.begin(), metrics.end()});
  std::string line = fmt::format("step {} validation:", step);
  for (const auto& [name, value] : metrics)
    line += fmt::format("  {} {:.4f}", name.substr(name.find('/') + 1), value);
  log::info("{}", line);
}

void Reporter::save_samples(const std::map<fs::path, std::string>& files) {
  for (const auto& [name, bytes] : files) {
    const fs::path file = run_ / "samples" / name;
    make_folder(file.parent_path());
    write_file(file, bytes, false);
    if (board_) board_->add_sample(name, bytes);
  }
}

void Reporter::save_worst_items(int64_t step, const std::string& json) {
  if (file_ == nullptr) return;
  const fs::path file = worst_items_file(run_, step);
  try {
    if (json.empty()) return remove_file(file);
    make_folder(file.parent_path());
    write_file(file, json, false);
  } catch (const Error&) {
    if (!failed_write_) failed_write_ = std::current_exception();
  }
}

void Reporter::event(int64_t step, const std::string& name, MetricFields fields) {
  fields.emplace(fields.begin(), "event", name);
  record("event", step, fields);
}

}  // namespace lockstep
