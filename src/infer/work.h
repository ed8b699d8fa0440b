#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "comm/partition.h"
#include "infer/journal.h"
#include "infer/task_files.h"

namespace lockstep {

/// One run of the task: a file for each input, and which of `--count`'s samples it is.
struct WorkItem {
  std::vector<const TaskFile*> files;  ///< In the order of the inputs' names.
  int64_t sample = 0;
  std::string name;

  std::string describe() const;
};

/// The numbered items of one `infer`, and where their results go. It is the same on every rank, and
/// nothing here is collective. The task and the journal must outlive it.
class Work {
 public:
  /// Each of `inputs` is written KEY=PATH. Throws an `InputError` if two results would share a
  /// name.
  Work(const TaskSpec& task, const std::vector<std::string>& inputs, int64_t count, fs::path out,
       const Journal& journal);

  const fs::path& out() const { return out_; }
  int64_t size() const { return size_; }
  /// The last input changes fastest, and `--count`'s samples faster still.
  WorkItem item(int64_t number) const;
  /// Returns the path, below the output folder, of the item's result called `output`.
  fs::path result_of(const WorkItem& item, const std::string& output) const;

  /// Throws an `InputError` if a result of these items would replace an input or a foreign file.
  void check_may_write(Range items) const;
  /// Reads the item's files, each once in this object's life.
  ResultOrigin origin_of(const WorkItem& item, uint64_t job);
  /// Whether all the item's results are there, whole, from this job and its inputs as they now are.
  bool is_done(const WorkItem& item, uint64_t job);
  /// Counts the files in the task's output folders that other jobs wrote, and this one will not.
  int64_t count_results_of_others(uint64_t job) const;

 private:
  void add_input(const std::string& assignment);
  bool is_earlier_result(const fs::path& below_out) const;
  void check_names() const;

  const TaskSpec& task_;
  int64_t count_;
  fs::path out_;
  const Journal& journal_;
  std::vector<std::string> keys_;
  std::vector<std::vector<TaskFile>> files_;  // There is a list for each of `keys_`.
  int64_t size_;
  std::unordered_map<const TaskFile*, uint64_t> hashes_;
};

}  // namespace lockstep
