#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "infer/task_inputs.h"
#include "loader/transforms.h"

namespace lockstep {

/// One file that a task reads.
struct TaskFile {
  fs::path path;
  std::string name;  ///< What its results are called: its path below the folder, less extension.
};

/// The files at `path`, itself a file or a folder, that hold the input's kind. Throws `InputError`.
std::vector<TaskFile> list_task_files(const fs::path& path, const InputSpec& input);

/// Runs a task on one choice of files at a time. With several inputs, the injectors that depend on
/// just one of them run once a file rather than once a combination.
class TaskRunner {
 public:
  /// A transform may take `timeout` seconds for a file.
  TaskRunner(const TaskSpec& task, std::map<std::string, InputPreparation> inputs,
             const Runner& runner, int64_t seed, int64_t step, double timeout);

  /// `files` has one for each input, in name order. The draws follow from the seed, the files'
  /// names and `sample`, so they are the same on any rank.
  State run(const std::vector<const TaskFile*>& files, int64_t sample);

 private:
  // What depends on one input alone.
  struct Stage {
    std::string key;
    std::vector<size_t> injectors;
    std::map<fs::path, State> results;
  };

  void plan_stages();
  State load(const std::string& key, const TaskFile& file) const;
  at::Tensor transformed(const std::string& table, const at::Tensor& sample, bool is_audio,
                         const TaskFile& file) const;
  void inject(const std::vector<size_t>& injectors, Key key, State& state) const;

  const TaskSpec& task_;
  std::map<std::string, InputPreparation> inputs_;
  std::optional<Transforms> transforms_;
  const Runner& runner_;
  Key key_;
  int64_t step_;
  std::vector<Stage> stages_;
  std::vector<size_t> rest_;
  std::set<std::string> read_later_;
};

}  // namespace lockstep
