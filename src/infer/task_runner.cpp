#include "infer/task_runner.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "loader/files.h"
#include "media/format.h"
#include "media/listing.h"

namespace lockstep {
namespace {

MediaKind media_kind_named(const std::string& name) {
  if (name == "audio") return MediaKind::kAudio;
  return name == "image" ? MediaKind::kImage : MediaKind::kArray;
}

// A file that claims the kind but cannot be read is kept, so that its failure is reported.
bool holds_kind(const fs::path& path, const ListedFile& file, MediaKind kind) {
  if (kind_by_extension(file.name) == kind) return true;
  try {
    return file.problem.empty() && kind_of(sniff_format(InputFile(path))) == kind;
  } catch (const InputError&) {
    return false;
  }
}

void check_input_shape(const at::Tensor& tensor, const std::vector<int64_t>& shape,
                       const fs::path& file) {
  const at::IntArrayRef found = tensor.sizes().slice(1);
  if (std::ranges::equal(shape, found,
                         [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; }))
    return;
  fail_input("{} has the shape {}, but the task needs {}, where -1 is any size", file.string(),
             format_shape(found), format_shape(shape));
}

}  // namespace

std::vector<TaskFile> list_task_files(const fs::path& path, const InputSpec& input) {
  if (!fs::exists(path)) fail_input("there is no file or folder {}", path.string());
  if (!fs::is_directory(path)) return {{path, path.stem()}};
  const MediaKind kind = media_kind_named(input.kind);
  std::vector<TaskFile> files;
  std::map<std::string, int> uses;
  for (const ListedFile& file : list_folder(path).files) {
    if (!holds_kind(path / file.name, file, kind)) continue;
    files.push_back({path / file.name, fs::path(file.name).replace_extension()});
    ++uses[files.back().name];
  }
  if (files.empty()) fail_input("{} holds no {} files", path.string(), input.kind);
  for (TaskFile& file : files) {  // a.wav and a.flac must not share a result.
    if (uses[file.name] > 1) file.name += file.path.extension().string();
  }
  return files;
}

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

void TaskRunner::plan_stages() {
  constexpr int kJoint = -1;
  std::map<std::string, int> stage_of;
  for (const auto& [key, input] : task_.inputs) {
    stage_of[key] = stage_of[key + "_length"] = static_cast<int>(stages_.size());
    stages_.push_back({key});
  }
  // Staging reorders the injectors, which is sound only while no key is written twice.
  bool staging = stages_.size() > 1;
  for (size_t i = 0; i < task_.injectors.size(); ++i) {
    const InjectorSpec& spec = task_.injectors[i];
    if (!spec.condition.holds_at({step_, false})) continue;
    std::set<int> sources;
    for (const std::string& key : spec.injector->inputs(step_))
      sources.insert(stage_of.try_emplace(key, kJoint).first->second);
    for (const std::string& key : spec.injector->outputs())
      staging = staging && !stage_of.contains(key);
    const int stage = staging && sources.size() == 1 ? *sources.begin() : kJoint;
    for (const std::string& key : spec.injector->outputs()) stage_of[key] = stage;
    (stage == kJoint ? rest_ : stages_[stage].injectors).push_back(i);
    if (stage != kJoint) continue;
    for (const std::string& key : spec.injector->inputs(step_)) read_later_.insert(key);
  }
  for (const auto& [name, output] : task_.outputs) read_later_.insert(output.key_or(name));
}

State TaskRunner::load(const std::string& key, const TaskFile& file) const {
  const InputSpec& input = task_.inputs.at(key);
  const InputPreparation& how = inputs_.at(key);
  LoadedFile loaded = load_file(file.path, how.kind, how.options, how.sample_rate, how.crop);
  if (input.shape) check_input_shape(loaded.tensor, *input.shape, file.path);
  const bool audio = how.kind == StoreKind::kAudio;
  if (how.options.has_python_transform())
    loaded.tensor = transformed(how.table, loaded.tensor, audio, file);
  State state;
  state.set(key, runner_.to_device(loaded.tensor),
            audio ? std::optional(loaded.sample_rate) : std::nullopt);
  if (audio)
    state.set(key + "_length", runner_.to_device(at::full({1}, loaded.tensor.size(-1), at::kLong)));
  return state;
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

State TaskRunner::run(const std::vector<const TaskFile*>& files, int64_t sample) {
  const c10::NoGradGuard no_grad;
  State state;
  Key joint_key = key_.fold(sample);
  for (size_t i = 0; i < stages_.size(); ++i) {
    Stage& stage = stages_[i];
    joint_key = joint_key.fold(files[i]->name);
    if (!stage.results.contains(files[i]->path)) {
      // The first input changes slowest, and an input with no stage would keep whole files.
      if (i == 0 || stage.injectors.empty()) stage.results.clear();
      State result = load(stage.key, *files[i]);
      inject(stage.injectors, key_.fold(files[i]->name), result);
      keep_detached(result, read_later_);
      stage.results[files[i]->path] = std::move(result);
    }
    const State& result = stage.results.at(files[i]->path);
    for (const std::string& key : result.keys())
      state.set(key, result.at(key), result.sample_rate(key));
  }
  inject(rest_, joint_key, state);
  return state;
}

}  // namespace lockstep
