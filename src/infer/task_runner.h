#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "infer/task_inputs.h"
#include "infer/work.h"
#include "loader/transforms.h"

namespace lockstep {

/// A stretch of the windowed input, already prepared, that stands in for its file.
struct InputWindow {
  LoadedFile part;
  std::optional<int64_t> number;  ///< Which window it is; none if it is the whole input.
};

/// Runs a task on one choice of files at a time. With several inputs, the injectors that depend on
/// just one of them run once a file rather than once a combination.
class TaskRunner {
 public:
  /// A transform may take `timeout` seconds for a file.
  TaskRunner(const TaskSpec& task, std::map<std::string, InputPreparation> inputs,
             const Runner& runner, int64_t seed, int64_t step, double timeout);

  const InputPreparation& preparation(const std::string& key) const { return inputs_.at(key); }
  at::Tensor to_device(const at::Tensor& tensor) const { return runner_.to_device(tensor); }
  /// Reads and prepares all of a file of the input `key`, on the CPU.
  LoadedFile load(const std::string& key, const TaskFile& file) const;
  /// Throws an `InputError` unless a file's shape, [1, ...], is what the input states.
  void check_shape(const std::string& key, at::IntArrayRef shape, const TaskFile& file) const;

  /// The draws follow from the seed, the files' names, the item's sample and the window's number,
  /// so they are the same on any rank. A numbered window runs only what precedes `window.join`.
  State run(const WorkItem& item, const InputWindow* window = nullptr);
  /// Runs the injectors that follow `window.join`.
  void run_after_join(const WorkItem& item, State& state) const;

 private:
  // What depends on one input alone.
  struct Stage {
    std::string key;
    std::vector<size_t> injectors;
    std::map<const TaskFile*, State> results;
  };

  size_t injectors_before_join() const;
  void plan_stages();
  State run_stage(const Stage& stage, const LoadedFile& loaded, Key key) const;
  const State& whole_stage(size_t index, const TaskFile& file);
  at::Tensor transformed(const std::string& table, const at::Tensor& sample, bool is_audio,
                         const TaskFile& file) const;
  Key key_of(const WorkItem& item) const;
  void inject(const std::vector<size_t>& injectors, Key key, State& state) const;

  const TaskSpec& task_;
  std::map<std::string, InputPreparation> inputs_;
  std::optional<Transforms> transforms_;
  const Runner& runner_;
  Key key_;
  int64_t step_;
  std::vector<Stage> stages_;
  std::vector<size_t> rest_;
  std::vector<size_t> after_join_;
  std::set<std::string> read_later_;
};

}  // namespace lockstep
