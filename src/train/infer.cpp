#include "train/infer.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "comm/deal.h"
#include "core/log.h"
#include "core/text.h"
#include "train/engine/statistics.h"
#include "train/engine/weights.h"
#include "train/machine.h"
#include "train/model_files.h"
#include "train/outputs.h"
#include "train/recipe/flow.h"
#include "train/run/clock.h"
#include "train/task_runner.h"

namespace lockstep {
namespace {

const TaskSpec& choose_task(const Recipe& recipe, const std::string& wanted) {
  std::vector<std::string> names;
  for (const auto& [name, task] : recipe.tasks) {
    if (wanted.empty() ? task.is_default || recipe.tasks.size() == 1 : name == wanted) return task;
    names.push_back(name);
  }
  if (names.empty()) fail_input("the recipe has no [infer.NAME] table, so there is no task to run");
  if (wanted.empty())
    fail_input("no task says default = true, so name one; {}", suggest("", names));
  fail_input("the recipe has no task '{}'; {}", wanted, suggest(wanted, names));
}

// Each input's files, in the inputs' name order.
std::vector<std::vector<TaskFile>> files_of_inputs(const TaskSpec& task,
                                                   const std::vector<std::string>& given) {
  std::vector<std::string> keys;
  for (const auto& [key, input] : task.inputs) keys.push_back(key);
  std::vector<std::vector<TaskFile>> files(keys.size());
  for (const std::string& assignment : given) {
    const size_t equals = assignment.find('=');
    if (equals == std::string::npos)
      fail_input("--input {} must be written KEY=PATH; for KEY, {}", assignment, suggest("", keys));
    const std::string key = assignment.substr(0, equals);
    if (!task.inputs.contains(key))
      fail_input("the task has no input '{}'; {}", key, suggest(key, keys));
    auto& list = files[std::ranges::find(keys, key) - keys.begin()];
    for (TaskFile& file : list_task_files(assignment.substr(equals + 1), task.inputs.at(key)))
      list.push_back(std::move(file));
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    if (files[i].empty()) fail_input("the task needs --input {}=PATH, a file or a folder", keys[i]);
    std::set<std::string> names;
    for (const TaskFile& file : files[i]) {
      if (names.insert(file.name).second) continue;
      fail_input("two files of the input '{}' are called {}, so their results would be too",
                 keys[i], file.name);
    }
  }
  return files;
}

at::Device set_up_inference(const RunOptions& run, Communicator* ranks) {
  if (ranks != nullptr) {
    set_up_machine(run, *ranks);
    return ranks->device();
  }
  return set_up_alone(run);
}

// Only those that the task calls, each with one set of weights.
Networks load_task_networks(const Recipe& recipe, const TaskSpec& task, const InferRequest& request,
                            const std::optional<Checkpoint>& checkpoint, at::Device device) {
  Networks networks;
  for (const InjectorSpec& spec : task.injectors) {
    for (const NetworkCall& call : spec.injector->calls())
      networks.try_emplace(call.network, recipe, call.network, device, false);
  }
  if (!checkpoint && (request.ema || request.raw))
    fail_input("--ema and --raw choose among a run's weights, but {} is a recipe",
               request.source.string());
  const auto has_ema = [&](const auto& entry) {
    return checkpoint->has(ema_file_name(entry.first));
  };
  // With --ema, one averaged network is enough: the others may well be frozen.
  const bool missing_ema = request.ema && std::ranges::none_of(networks, has_ema);
  const std::optional<bool> ema =
      request.raw || missing_ema ? std::optional(request.ema) : std::nullopt;
  for (auto& [name, network] : networks) {
    if (checkpoint && checkpoint->has(network_file_name(name))) {
      load_weights(network.network(), checkpoint->weights_file(name, ema));
    } else if (recipe.networks.at(name).weights) {
      network.load_first_weights();
    } else if (model_file_of(*recipe.networks.at(name).architecture) == nullptr) {
      fail_input(
          "the network '{0}' has no weights; name a run instead of a recipe, or add --set "
          "networks.{0}.weights=FILE",
          name);
    }
  }
  return networks;
}

struct Job {
  std::vector<const TaskFile*> files;
  int64_t sample = 0;
  std::string name;
};

// The last input changes fastest, and `--count`'s samples faster still.
Job job_numbered(int64_t number, const std::vector<std::vector<TaskFile>>& inputs, int64_t count) {
  Job job{std::vector<const TaskFile*>(inputs.size()), number % count};
  number /= count;
  for (size_t i = inputs.size(); i-- > 0; number /= std::ssize(inputs[i])) {
    job.files[i] = &inputs[i][number % std::ssize(inputs[i])];
  }
  for (const TaskFile* file : job.files) {
    std::string part = file->name;
    if (!job.name.empty()) std::ranges::replace(part, '/', '_');
    job.name += (job.name.empty() ? "" : "+") + part;
  }
  if (inputs.empty()) job.name = fmt::format("{:06}", job.sample);
  if (!inputs.empty() && count > 1) job.name += fmt::format("-{}", job.sample);
  return job;
}

fs::path write_outputs(const Recipe& recipe, const TaskSpec& task, const State& state,
                       const Job& job, const fs::path& out) {
  fs::path file;
  for (const auto& [name, output] : task.outputs) {
    const EncodedFile encoded = encode_output(output, show_key(recipe, name, output, state));
    file = out / name / (job.name + encoded.ending);
    for (const TaskFile* input : job.files) {
      std::error_code absent;
      if (fs::equivalent(file, input->path, absent))
        fail_input("its result would overwrite it; use another --out");
    }
    make_folder(file.parent_path());
    write_file(file, encoded.bytes, false);
  }
  return file;
}

}  // namespace

ExitCode infer(const InferRequest& request, Communicator* ranks) {
  if (request.ema && request.raw) fail_input("--ema and --raw exclude each other");
  if (request.count < 1) fail_input("--count must be at least 1, but is {}", request.count);
  std::optional<Checkpoint> checkpoint;
  if (names_a_run(request.source)) checkpoint = find_checkpoint(request.source);
  const Recipe recipe =
      load_recipe(checkpoint ? checkpoint->recipe_file() : request.source, request.overrides);
  for (const std::string& note : replace_lost_models(recipe)) log::warning("{}", note);
  const TaskSpec& task = choose_task(recipe, request.task);
  const auto inputs = files_of_inputs(task, request.inputs);

  const at::Device device = set_up_inference(recipe.run, ranks);
  Networks networks = load_task_networks(recipe, task, request, checkpoint, device);
  const Statistics statistics = checkpoint ? read_statistics(*checkpoint) : Statistics();
  for (const InjectorSpec& spec : task.injectors) give_statistics(spec, statistics);
  const Runner runner(networks, device, recipe.run.scalar_type());
  TaskRunner task_runner(recipe, task, runner, request.seed, recipe.run.steps - 1);

  int64_t total = request.count;
  for (const auto& files : inputs) total *= std::ssize(files);
  const Range mine = ranks != nullptr ? deal(total, ranks->rank(), ranks->size()) : Range{0, total};
  int64_t failed = 0;
  fs::path last;
  Stopwatch since_shown;
  for (int64_t number = mine.begin; number < mine.end; ++number) {
    const Job job = job_numbered(number, inputs, request.count);
    try {
      last = write_outputs(recipe, task, task_runner.run(job.files, job.sample), job, request.out);
    } catch (const InputError& error) {
      if (inputs.empty() || total == 1) throw;
      log::write(log::Level::kError, fmt::format("{}: {}", job.name, error.what()));
      ++failed;
    }
    if (since_shown.seconds() < 5) continue;
    since_shown = {};
    log::progress(fmt::format("{}% done", 100 * (number + 1 - mine.begin) / mine.size()));
  }
  if (ranks != nullptr) {
    const std::vector<std::string> counts =
        ranks->all_gather(std::to_string(std::exchange(failed, 0)));
    for (const std::string& count : counts) failed += std::stoll(count);
  }
  if (failed > 0)
    fail_input("{} of {} failed, as said above; the others are in {}", failed, total,
               request.out.string());
  const bool one_file = total == 1 && task.outputs.size() == 1;
  log::info("Wrote {}", one_file ? last.string()
                                 : fmt::format("{} result(s) to {}", total, request.out.string()));
  return ExitCode::kFinished;
}

}  // namespace lockstep
