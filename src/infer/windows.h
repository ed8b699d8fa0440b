#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "infer/long_input.h"
#include "infer/result_file.h"
#include "infer/task_runner.h"

namespace lockstep {

/// Throws an `InputError` if the task has windows, and an output that they can never give.
void check_windows_suit_outputs(const TaskSpec& task);

/// Runs a task that has a `window`. Its arguments must outlive it, and it is not collective.
class WindowedTask {
 public:
  WindowedTask(const Recipe& recipe, const TaskSpec& task, TaskRunner& runner,
               fs::path scratch_folder);

  /// An input that fits into one window is run whole. `report` hears what share is done.
  void run(const WorkItem& item, ResultFiles& results, const std::function<void(double)>& report);

 private:
  /// The windows along each axis that has several. There are at most two such axes.
  using Grid = std::vector<std::vector<Cut>>;
  /// The tensors that are taken from each window's state, by output, or by key with `join`.
  using Pieces = std::map<std::string, Shown>;
  /// For each piece that is blended, a `Growth` for each axis of the grid.
  using Layout = std::map<std::string, std::vector<Growth>>;

  Grid grid_of(const LongInput& input) const;
  std::vector<int64_t> dims_to_cut(const LongInput& input) const;
  Pieces run_window(const WorkItem& item, const LongInput& input, const std::vector<Cut>& cuts,
                    int64_t number);
  void run_grid(const WorkItem& item, const LongInput& input, const Grid& grid,
                ResultFiles& results, const std::function<void(double)>& report);
  /// Returns the state of the whole input, from the parts of the keys that `join` names.
  State joined_state(const LongInput& input, const Layout& layout, const Pieces& first,
                     const std::map<std::string, std::vector<at::Tensor>>& parts) const;
  /// Takes a window's piece of an output that is not blended.
  void combine(const std::string& name, const Shown& piece, Pieces& combined);
  bool is_blended(const std::string& piece) const;
  const Layout& layout_of(const WorkItem& item, const LongInput& input,
                          const std::vector<Cut>& cuts, const Pieces& first);

  const Recipe& recipe_;
  const TaskSpec& task_;
  const WindowSpec& spec_;
  TaskRunner& runner_;
  fs::path scratch_folder_;
  bool has_noted_spectrogram_ = false;
  std::map<std::vector<int64_t>, Layout>
      layouts_;  // The key is a window's shape and cut dimensions.
};

}  // namespace lockstep
