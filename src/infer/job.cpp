#include "infer/job.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <new>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"

namespace lockstep {

InferJob::InferJob(const Recipe& recipe, const TaskSpec& task, TaskRunner& runner, Work& work,
                   const Journal& journal, uint64_t hash, Communicator* comm)
    : recipe_(recipe),
      task_(task),
      runner_(runner),
      work_(work),
      journal_(journal),
      hash_(hash),
      comm_(comm) {
  if (task.has_windows()) windows_.emplace(recipe, task, runner, journal.folder());
}

std::vector<int64_t> InferJob::gathered(const std::vector<int64_t>& mine) const {
  if (comm_ == nullptr) return mine;
  std::vector<int64_t> all;
  for (const auto& theirs : comm_->all_gather(mine))
    all.insert(all.end(), theirs.begin(), theirs.end());
  return all;
}

std::vector<int64_t> InferJob::find_missing(bool overwrite) {
  const Range mine = partition(work_.size(), rank(), ranks());
  std::vector<int64_t> missing;
  for (int64_t number = mine.begin; number < mine.end; ++number) {
    if (overwrite || !work_.is_done(work_.item(number), hash_)) missing.push_back(number);
    if (since_shown_.seconds() < 10) continue;
    since_shown_ = {};
    log::progress(fmt::format("checking earlier results: {}%", 100 * number / mine.size()));
  }
  return gathered(missing);
}

std::vector<int64_t> InferJob::own_share(const std::vector<int64_t>& missing) const {
  // Neighbouring combinations share the work on their first input.
  if (task_.inputs.size() > 1) {
    const Range mine = partition(std::ssize(missing), rank(), ranks());
    return {missing.begin() + mine.begin, missing.begin() + mine.end};
  }
  // Neighbouring files tend to be of a size, so dealing them in turn evens out the ranks' work.
  std::vector<int64_t> mine;
  for (int64_t i = rank(); i < std::ssize(missing); i += ranks()) mine.push_back(missing[i]);
  return mine;
}

// None of an item's results appears unless all are sound.
void InferJob::make_results(const WorkItem& item, const std::function<void(double)>& report) {
  // The inputs are hashed before they are read, so one that changes meanwhile is done again.
  const ResultOrigin origin = work_.origin_of(item, hash_);
  ResultFiles results;
  for (const auto& [name, output] : task_.outputs) {
    results.try_emplace(name, name, output, work_.out() / work_.result_of(item, name),
                        journal_.folder());
  }
  if (windows_) {
    windows_->run(item, results, report);
  } else {
    set_results(recipe_, task_, runner_.run(item), results);
  }
  for (auto& [name, result] : results)
    journal_.record(work_.result_of(item, name), origin, result.write());
  for (auto& [name, result] : results) result.publish();
}

// A fault of the disk or the device is not caught, since it would fail every other item too.
ExitCode InferJob::attempt(const WorkItem& item, const std::function<void(double)>& report) {
  constexpr const char* kNoMemory = "out of memory; smaller windows (--window) need less";
  const auto failure = [&](std::string text, ExitCode code) {
    if (const std::string files = item.describe(); !text.starts_with(files))
      text.insert(0, files + ": ");
    if (task_.inputs.empty() || work_.size() == 1) throw Error(text, code);
    log::write(log::Level::kError, text);
    return code;
  };
  try {
    make_results(item, report);
    return ExitCode::kFinished;
  } catch (const InputError& error) {
    return failure(error.what(), ExitCode::kBadInput);
  } catch (const c10::OutOfMemoryError&) {
    return failure(kNoMemory, ExitCode::kFailed);
  } catch (const std::bad_alloc&) {
    return failure(kNoMemory, ExitCode::kFailed);
  }
}

// The ranks do not talk while they work, so this takes the others to be as far as rank 0.
void InferJob::show_progress(double share, int64_t missing) {
  const double seconds = since_start_.seconds();
  if (since_shown_.seconds() < std::clamp(seconds / 20, 1.0, 60.0)) return;
  since_shown_ = {};
  const double made = share * static_cast<double>(missing);
  const double rate = made / seconds;
  const double done = static_cast<double>(work_.size() - missing) + made;
  log::progress(fmt::format(
      "{}{}/{} ({:.0f}%)  {}  {} left", ranks() > 1 ? "about " : "", static_cast<int64_t>(done),
      work_.size(), 100 * done / static_cast<double>(work_.size()),
      rate >= 1 ? fmt::format("{:.1f} items/s", rate) : format_duration(1 / rate) + " an item",
      format_duration(seconds * (1 - share) / share)));
}

// An item that failed must not seem to have a result among those of the others.
void InferJob::set_aside_stale_results(const std::vector<int64_t>& failed) {
  for (const int64_t number : failed) {
    const WorkItem item = work_.item(number);
    if (work_.is_done(item, hash_)) continue;
    for (const auto& [name, output] : task_.outputs) {
      const fs::path result = work_.result_of(item, name);
      const fs::path aside = journal_.folder() / "stale" / result;
      if (type_of_path(work_.out() / result) != fs::file_type::regular) continue;
      try {
        make_folder(aside.parent_path());
        rename_file(work_.out() / result, aside);
        log::warning("{} was of other weights, settings or inputs, and is now {}",
                     (work_.out() / result).string(), aside.string());
      } catch (const Error& error) {
        log::warning("a result of other weights, settings or inputs remains: {}", error.what());
      }
    }
  }
}

void InferJob::report_success(int64_t made) const {
  const fs::path& out = work_.out();
  if (made == 0) {
    log::info("All {} result(s) are in {} already; --overwrite makes them again", work_.size(),
              out.string());
  } else if (work_.size() == 1 && task_.outputs.size() == 1) {
    log::info("Wrote {}",
              (out / work_.result_of(work_.item(0), task_.outputs.begin()->first)).string());
  } else {
    log::info("Wrote {} result(s) to {} in {}", made, out.string(),
              format_duration(since_start_.seconds()));
  }
}

void InferJob::run(bool overwrite) {
  if (const int64_t others = rank() == 0 ? work_.count_results_of_others(hash_) : 0; others > 0) {
    log::warning(
        "{} holds {} result(s) for other inputs that came from other weights or settings. They "
        "stay; to keep them apart, use another --out",
        work_.out().string(), others);
  }
  const std::vector<int64_t> missing = find_missing(overwrite);
  const auto count = std::ssize(missing);
  if (count > 0 && count < work_.size())
    log::info("{} of {} are done already", work_.size() - count, work_.size());
  if (count > 0) make_folder(journal_.folder());  // A wrong --out is said once, not for each item.

  const std::vector<int64_t> mine = own_share(missing);
  std::vector<int64_t> failed;
  std::vector<int64_t> lacked_memory;
  since_start_ = since_shown_ = {};
  for (size_t i = 0; i < mine.size(); ++i) {
    const auto report = [&](double part) {
      show_progress((static_cast<double>(i) + part) / static_cast<double>(mine.size()), count);
    };
    const WorkItem item = work_.item(mine[i]);
    if (comm_ != nullptr) comm_->set_activity(item.describe());
    const ExitCode code = attempt(item, report);
    if (code != ExitCode::kFinished) failed.push_back(mine[i]);
    if (code == ExitCode::kFailed) lacked_memory.push_back(mine[i]);
    report(1);
  }

  failed = gathered(failed);
  if (failed.empty()) return report_success(count);
  // If all failed, the fault is likely the command's, and the earlier results are still of a kind.
  if (rank() == 0 && std::ssize(failed) < work_.size()) set_aside_stale_results(failed);
  throw Error(fmt::format("{} of {} failed, as said above; the others are in {}", failed.size(),
                          work_.size(), work_.out().string()),
              gathered(lacked_memory).empty() ? ExitCode::kBadInput : ExitCode::kFailed);
}

}  // namespace lockstep
