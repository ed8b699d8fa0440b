#include "infer/work.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <unordered_set>

#include "core/checksum.h"
#include "core/file_system.h"
#include "core/text.h"
#include "infer/outputs.h"
#include "media/listing.h"
#include "run/own_files.h"

namespace lockstep {

std::string WorkItem::describe() const {
  std::vector<std::string> parts;
  for (const TaskFile* file : files) parts.push_back(file->describe());
  return parts.empty() ? "sample " + name : fmt::format("{}", fmt::join(parts, " with "));
}

Work::Work(const TaskSpec& task, const std::vector<std::string>& inputs, int64_t count,
           fs::path out, const Journal& journal)
    : task_(task),
      count_(count),
      out_(std::move(out)),
      journal_(journal),
      files_(task.inputs.size()),
      size_(count) {
  constexpr int64_t kMostItems = 100'000'000;
  for (const auto& [key, input] : task.inputs) keys_.push_back(key);
  for (const std::string& assignment : inputs) add_input(assignment);
  for (size_t i = 0; i < keys_.size(); ++i) {
    if (files_[i].empty())
      fail_input("the task needs --input {}=PATH, a file, a folder or a store", keys_[i]);
    std::unordered_map<std::string_view, const TaskFile*> named;
    for (const TaskFile& file : files_[i]) {
      const auto [other, is_new] = named.emplace(file.name, &file);
      if (is_new) continue;
      fail_input(
          "two files of the input '{}' are called {}, so their results would be too: {} and {}",
          keys_[i], file.name, other->second->describe(), file.describe());
    }
    size_ = std::min(size_, kMostItems + 1) * std::ssize(files_[i]);
  }
  if (size_ > kMostItems) {
    fail_input("every combination of the inputs, times --count, makes more than {} results",
               format_count(kMostItems));
  }
  if (keys_.size() > 1 || count_ > 1) check_names();
}

void Work::add_input(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos)
    fail_input("--input {} must be written KEY=PATH; for KEY, {}", assignment, suggest("", keys_));
  const std::string key = assignment.substr(0, equals);
  if (!task_.inputs.contains(key))
    fail_input("the task has no input '{}'; {}", key, suggest(key, keys_));
  const fs::path path = assignment.substr(equals + 1);
  // Where --out lies in the input's folder, a rerun must not take the results for further inputs.
  const fs::path out_below = fs::weakly_canonical(fs::absolute(out_))
                                 .lexically_relative(fs::weakly_canonical(fs::absolute(path)));
  const bool holds_out = !out_below.empty() && *out_below.begin() != "..";
  const auto is_result = [&](const fs::path& name) {
    return holds_out && is_earlier_result(name.lexically_relative(out_below));
  };
  auto& list = files_[std::ranges::find(keys_, key) - keys_.begin()];
  for (TaskFile& file : list_task_files(path, task_.inputs.at(key), is_result))
    list.push_back(std::move(file));
}

bool Work::is_earlier_result(const fs::path& below_out) const {
  return !below_out.empty() && task_.outputs.contains(*below_out.begin()) &&
         journal_.lists(below_out);
}

void Work::check_names() const {
  std::unordered_map<std::string, int64_t> numbers;
  for (int64_t number = 0; number < size_; ++number) {
    const WorkItem one = item(number);
    if (const auto [other, is_new] = numbers.emplace(one.name, number); !is_new) {
      fail_input("the results of {} and of {} would both be called {}; rename one of the files",
                 item(other->second).describe(), one.describe(), one.name);
    }
  }
}

WorkItem Work::item(int64_t number) const {
  WorkItem item{std::vector<const TaskFile*>(files_.size()), number % count_};
  number /= count_;
  for (size_t i = files_.size(); i-- > 0; number /= std::ssize(files_[i])) {
    item.files[i] = &files_[i][number % std::ssize(files_[i])];
  }
  for (const TaskFile* file : item.files) {
    std::string part = file->name;
    if (!item.name.empty()) std::ranges::replace(part, '/', '_');
    item.name += (item.name.empty() ? "" : "+") + part;
  }
  if (files_.empty()) item.name = fmt::format("{:06}", item.sample);
  if (!files_.empty() && count_ > 1) item.name += fmt::format("-{}", item.sample);
  return item;
}

fs::path Work::result_of(const WorkItem& item, const std::string& output) const {
  return fs::path(output) / (item.name + ending_of(task_.outputs.at(output)));
}

void Work::check_may_write(Range items) const {
  std::optional<std::unordered_set<std::string>> read;
  const auto is_input = [&](const fs::path& file) {
    if (!read) {
      read.emplace();
      for (const TaskFile& input : files_ | std::views::join) {
        std::error_code reported_when_read;
        if (!input.store) read->insert(fs::weakly_canonical(input.path, reported_when_read));
      }
    }
    return read->contains(fs::canonical(file));
  };
  for (int64_t number = items.begin; number < items.end; ++number) {
    for (const auto& [name, output] : task_.outputs) {
      const fs::path result = result_of(item(number), name);
      const fs::path file = out_ / result;
      if (std::error_code reported_when_written; !fs::exists(file, reported_when_written)) continue;
      if (is_input(file))
        fail_input("a result would overwrite the input {}; use another --out", file.string());
      // Plain text has no room for a mark, so only the journal knows it for our own.
      if (output.kind != "text" || !journal_.vouches_for(result)) check_may_replace(file);
    }
  }
}

ResultOrigin Work::origin_of(const WorkItem& item, uint64_t job) {
  Checksum hash;
  hash.add(&item.sample, sizeof item.sample);
  for (const TaskFile* file : item.files) {
    if (!hashes_.contains(file)) hashes_.emplace(file, file->hash_contents());
    hash.add(file->name);
    hash.add(&hashes_.at(file), sizeof(uint64_t));
  }
  return {job, hash.value()};
}

bool Work::is_done(const WorkItem& item, uint64_t job) {
  try {
    return std::ranges::all_of(task_.outputs, [&](const auto& output) {
      const fs::path result = result_of(item, output.first);
      return journal_.lists(result, job) && journal_.vouches_for(result, origin_of(item, job));
    });
  } catch (const InputError&) {
    return false;  // Running the item reports what cannot be read.
  }
}

int64_t Work::count_results_of_others(uint64_t job) const {
  if (!journal_.has_other_jobs(job)) return 0;
  int64_t count = 0;
  for (const auto& [name, output] : task_.outputs) {
    if (type_of_path(out_ / name) != fs::file_type::directory) continue;
    std::unordered_set<std::string> others;
    for (const ListedFile& file : list_folder(out_ / name).files) {
      const fs::path result = fs::path(name) / file.name;
      if (file.problem.empty() && journal_.lists(result)) others.insert(result);
    }
    for (int64_t number = 0; number < size_ && !others.empty(); ++number)
      others.erase(result_of(item(number), name));
    count += std::ranges::count_if(
        others, [&](const std::string& result) { return !journal_.vouches_for_job(result, job); });
  }
  return count;
}

}  // namespace lockstep
