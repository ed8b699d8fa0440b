#include "infer/task_runner.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "loader/files.h"

namespace lockstep {

TaskRunner::TaskRunner(const TaskSpec& task, std::map<std::string, InputPreparation> inputs,
                       const Runner& runner, int64_t seed, int64_t step, double timeout)
    : task_(task),
      inputs_(std::move(inputs)),
      runner_(runner),
      key_(Key(seed).fold("infer")),
      step_(step) {
  DataTables tables;
  for (const auto& [key, how] : inputs_) tables[how.table] = how.options;
  if (has_python_transforms(tables)) transforms_.emplace(tables, 1, timeout);
  plan_stages();
}

size_t TaskRunner::injectors_before_join() const {
  size_t count = task_.injectors.size();
  if (!task_.has_windows() || task_.window->join.empty()) return count;
  const auto makes_joined_key = [&](const InjectorSpec& spec) {
    const std::vector<std::string> made = spec.injector->outputs();
    return std::ranges::find_first_of(made, task_.window->join) != made.end();
  };
  while (count > 0 && !makes_joined_key(task_.injectors[count - 1])) --count;
  return count;
}

void TaskRunner::plan_stages() {
  constexpr int kJoint = -1;
  std::map<std::string, int> stage_of;
  for (const auto& [key, input] : task_.inputs) {
    stage_of[key] = stage_of[key + "_length"] = static_cast<int>(stages_.size());
    stages_.push_back({key});
  }
  // Staging reorders the injectors, which is sound only while no key is written twice.
  bool staging = stages_.size() > 1;
  const size_t before_join = injectors_before_join();
  for (size_t i = 0; i < task_.injectors.size(); ++i) {
    const InjectorSpec& spec = task_.injectors[i];
    if (!spec.condition.holds_at({step_, false})) continue;
    std::set<int> sources;
    for (const std::string& key : spec.injector->inputs(step_))
      sources.insert(stage_of.try_emplace(key, kJoint).first->second);
    for (const std::string& key : spec.injector->outputs())
      staging = staging && !stage_of.contains(key);
    staging = staging && i < before_join;
    const int stage = staging && sources.size() == 1 ? *sources.begin() : kJoint;
    for (const std::string& key : spec.injector->outputs()) stage_of[key] = stage;
    auto& joint = i < before_join ? rest_ : after_join_;
    (stage == kJoint ? joint : stages_[stage].injectors).push_back(i);
    if (stage != kJoint) continue;
    for (const std::string& key : spec.injector->inputs(step_)) read_later_.insert(key);
  }
  for (const auto& [name, output] : task_.outputs) read_later_.insert(output.key_or(name));
  if (task_.window) read_later_.insert(task_.window->join.begin(), task_.window->join.end());
}

void TaskRunner::check_shape(const std::string& key, at::IntArrayRef shape,
                             const TaskFile& file) const {
  const auto& wanted = task_.inputs.at(key).shape;
  const auto allows = [](int64_t stated, int64_t size) { return stated < 0 || stated == size; };
  if (!wanted || std::ranges::equal(*wanted, shape.slice(1), allows)) return;
  fail_input("{} has the shape {}, but the task needs {}, where -1 is any size", file.describe(),
             format_shape(shape.slice(1)), format_shape(*wanted));
}

LoadedFile TaskRunner::load(const std::string& key, const TaskFile& file) const {
  const InputPreparation& how = inputs_.at(key);
  LoadedFile loaded =
      file.store
          ? load_item(*file.store, file.item, how.options, how.sample_rate, how.crop, how.channels)
          : load_file(file.path, how.kind, how.options, how.sample_rate, how.crop, how.channels);
  check_shape(key, loaded.tensor.sizes(), file);
  if (how.options.has_python_transform())
    loaded.tensor = transformed(how.table, loaded.tensor, how.kind == StoreKind::kAudio, file);
  return loaded;
}

at::Tensor TaskRunner::transformed(const std::string& table, const at::Tensor& sample,
                                   bool is_audio, const TaskFile& file) const {
  MicroBatch batch{.items = {table + ": " + file.name}, .samples = 1};
  batch.tensors.push_back({table, sample});
  // A file has no label, but a transform may well pass one on.
  batch.tensors.push_back({table + "_label", at::zeros({1}, at::kLong)});
  if (is_audio)
    batch.tensors.push_back({table + "_length", at::full({1}, sample.size(-1), at::kLong)});
  transforms_->apply(batch, SampleUse::kInference, key_.fold(file.name), 0);
  return batch.tensors.front().tensor;
}

void TaskRunner::inject(const std::vector<size_t>& injectors, Key key, State& state) const {
  const Pass pass{{step_, false}, key};
  for (const size_t i : injectors) runner_.inject("infer", task_.injectors, state, pass, i, i + 1);
}

State TaskRunner::run_stage(const Stage& stage, const LoadedFile& loaded, Key key) const {
  const bool audio = inputs_.at(stage.key).kind == StoreKind::kAudio;
  State state;
  state.set(stage.key, to_device(loaded.tensor),
            audio ? std::optional(loaded.sample_rate) : std::nullopt);
  if (audio)
    state.set(stage.key + "_length", to_device(at::full({1}, loaded.tensor.size(-1), at::kLong)));
  inject(stage.injectors, key, state);
  keep_detached(state, read_later_);
  return state;
}

const State& TaskRunner::whole_stage(size_t index, const TaskFile& file) {
  Stage& stage = stages_[index];
  if (!stage.results.contains(&file)) {
    // The first input changes slowest, and an input with no stage would keep whole files.
    if (index == 0 || stage.injectors.empty()) stage.results.clear();
    stage.results.emplace(&file, run_stage(stage, load(stage.key, file), key_.fold(file.name)));
  }
  return stage.results.at(&file);
}

Key TaskRunner::key_of(const WorkItem& item) const {
  Key key = key_.fold(item.sample);
  for (const TaskFile* file : item.files) key = key.fold(file->name);
  return key;
}

State TaskRunner::run(const WorkItem& item, const InputWindow* window) {
  const c10::NoGradGuard no_grad;
  const bool is_part = window != nullptr && window->number.has_value();
  const auto for_window = [&](Key key) { return is_part ? key.fold(*window->number) : key; };
  State state;
  for (size_t i = 0; i < stages_.size(); ++i) {
    const TaskFile& file = *item.files[i];
    const State result = window != nullptr && stages_[i].key == task_.windowed_input()
                             ? run_stage(stages_[i], window->part, for_window(key_.fold(file.name)))
                             : whole_stage(i, file);
    for (const std::string& key : result.keys())
      state.set(key, result.at(key), result.sample_rate(key));
  }
  inject(rest_, for_window(key_of(item)), state);
  if (!is_part) run_after_join(item, state);
  return state;
}

void TaskRunner::run_after_join(const WorkItem& item, State& state) const {
  const c10::NoGradGuard no_grad;
  inject(after_join_, key_of(item), state);
}

}  // namespace lockstep
