#include "infer/infer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

#include "comm/partition.h"
#include "core/log.h"
#include "core/text.h"
#include "engine/machine.h"
#include "engine/statistics.h"
#include "engine/turns.h"
#include "engine/weights.h"
#include "infer/outputs.h"
#include "infer/task_runner.h"
#include "recipe/model_files.h"
#include "recipe/python_session.h"
#include "recipe/record.h"
#include "run/clock.h"
#include "run/own_files.h"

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

// Lists each input's files, in the inputs' name order.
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

// Loads only the networks that the task calls. Plain calls get the weights that the run validated.
Networks load_task_networks(const Recipe& recipe, const TaskSpec& task, const InferRequest& request,
                            const std::optional<Checkpoint>& checkpoint, at::Device device) {
  if (!checkpoint && (request.ema || request.raw))
    fail_input("--ema and --raw choose among a run's weights, but {} is a recipe",
               request.source.string());
  std::map<std::string, bool> asks_for_average;
  for (const InjectorSpec& spec : task.injectors) {
    for (const NetworkCall& call : spec.injector->calls())
      asks_for_average[call.network] |= call.ema;
  }
  const auto has_average = [&](const auto& entry) {
    return checkpoint && checkpoint->has(ema_file_name(entry.first));
  };
  // With --ema, one averaged network is enough: the others may well be frozen.
  const bool missing_ema = request.ema && std::ranges::none_of(asks_for_average, has_average);
  Networks networks;
  for (const auto& entry : asks_for_average) {
    const std::string& name = entry.first;
    const NetworkSpec& spec = recipe.networks.at(name);
    const bool may_average = has_average(entry) && !request.raw;
    const bool average = may_average && (request.ema || spec.ema.delivered);
    const bool both = may_average && !average && entry.second;
    ManagedNetwork& network = networks.try_emplace(name, recipe, name, device, both).first->second;
    if (checkpoint && checkpoint->has(network_file_name(name))) {
      load_weights(network.network(), *spec.architecture,
                   checkpoint->weights_file(name, average || missing_ema));
      if (both)
        load_weights(*network.averaged(), *spec.architecture, checkpoint->weights_file(name, true));
    } else if (spec.weights) {
      network.load_first_weights();
    } else if (!spec.architecture->has_own_weights()) {
      fail_input(
          "the network '{0}' has no weights; name a run instead of a recipe, or add --set "
          "networks.{0}.weights=FILE",
          name);
    }
  }
  return networks;
}

// Loads the checkpoint's recipe, with what the run recorded beside it.
Recipe recipe_of_checkpoint(const Checkpoint& checkpoint, const InferRequest& request) {
  Recipe recipe = load_recipe(checkpoint.recipe_file(), request.overrides);
  std::vector<std::string> unread = {"phases*", "samples*",  "checkpoint*",     "validation*",
                                     "log*",    "run.batch", "run.micro_batch", "run.seed"};
  for (const std::string& name : checkpoint.networks()) {
    for (const char* key : {"weights*", "freeze", "ema*"})
      unread.push_back(fmt::format("networks.{}.{}", name, key));
    recipe.networks.at(name).ema.delivered = delivers_average(checkpoint, name);
  }
  for (const RecipeChange& change :
       recipe_changes(load_recipe(checkpoint.recipe_file()).tree, recipe.tree)) {
    if (!matches_any(unread, change.key)) continue;
    fail_input(
        "--set changes {}, which `infer` does not read from a run. --seed, --ema and --raw choose "
        "its noise and weights; for other weights, name a recipe",
        change.key);
  }
  return recipe;
}

// A recipe that states no audio rate takes that of its stores.
void state_sample_rates(Recipe& recipe, const TableRecords& records) {
  if (recipe.sample_rate()) return;
  for (auto& [key, options] : recipe.data) {
    const auto record = records.find(key);
    if (record != records.end() && record->second.sample_rate > 0 && !options.sample_rate)
      options.sample_rate = record->second.sample_rate;
  }
}

// One run of the task: a file for each input, and which of `--count`'s samples it is.
struct WorkItem {
  std::vector<const TaskFile*> files;
  int64_t sample = 0;
  std::string name;
};

// The last input changes fastest, and `--count`'s samples faster still.
WorkItem item_numbered(int64_t number, const std::vector<std::vector<TaskFile>>& inputs,
                       int64_t count) {
  WorkItem item{std::vector<const TaskFile*>(inputs.size()), number % count};
  number /= count;
  for (size_t i = inputs.size(); i-- > 0; number /= std::ssize(inputs[i])) {
    item.files[i] = &inputs[i][number % std::ssize(inputs[i])];
  }
  for (const TaskFile* file : item.files) {
    std::string part = file->name;
    if (!item.name.empty()) std::ranges::replace(part, '/', '_');
    item.name += (item.name.empty() ? "" : "+") + part;
  }
  if (inputs.empty()) item.name = fmt::format("{:06}", item.sample);
  if (!inputs.empty() && count > 1) item.name += fmt::format("-{}", item.sample);
  return item;
}

std::string describe_item(const WorkItem& item) {
  std::vector<std::string> paths;
  for (const TaskFile* file : item.files) paths.push_back(file->path);
  return paths.empty() ? "sample " + item.name : fmt::format("{}", fmt::join(paths, " with "));
}

fs::path result_file(const fs::path& out, const std::string& name, const OutputSpec& output,
                     const WorkItem& item) {
  return out / name / (item.name + ending_of(output));
}

// Every rank checks all result files before any is written, so that they refuse together.
void check_result_files(const TaskSpec& task, const std::vector<std::vector<TaskFile>>& inputs,
                        const InferRequest& request, int64_t total) {
  std::set<fs::path> read;
  for (const auto& files : inputs) {
    for (const TaskFile& file : files) read.insert(fs::weakly_canonical(file.path));
  }
  std::unordered_map<std::string, int64_t> numbers;
  for (int64_t number = 0; number < total; ++number) {
    const WorkItem item = item_numbered(number, inputs, request.count);
    if (const auto [other, is_new] = numbers.emplace(item.name, number); !is_new) {
      fail_input("the results of {} and of {} would both be called {}; rename one of the files",
                 describe_item(item_numbered(other->second, inputs, request.count)),
                 describe_item(item), item.name);
    }
    for (const auto& [name, output] : task.outputs) {
      const fs::path file = result_file(request.out, name, output, item);
      if (!fs::exists(file)) continue;
      if (read.contains(fs::canonical(file)))
        fail_input("a result would overwrite the input {}; use another --out", file.string());
      check_may_replace(file);
    }
  }
}

// Writes none of an item's results unless all are sound. Returns the last file.
fs::path write_outputs(const Recipe& recipe, const TaskSpec& task, const State& state,
                       const WorkItem& item, const fs::path& out) {
  std::vector<std::pair<fs::path, std::string>> files;
  for (const auto& [name, output] : task.outputs) {
    Shown shown = show_key(recipe, name, output, state);
    shown.tensor = shown.tensor.cpu();
    if (shown.tensor.is_floating_point()) {
      // The check is in float32, as the file is, since a large float64 does not fit.
      const auto bad = shown.tensor.to(at::kFloat).isfinite().logical_not().sum().item<int64_t>();
      if (bad > 0) {
        fail_input("its result '{}' is not finite in {} of {} values", name, bad,
                   shown.tensor.numel());
      }
    }
    files.emplace_back(result_file(out, name, output, item),
                       mark_as_own(encode_output(output, shown)));
  }
  for (const auto& [file, bytes] : files) {
    make_folder(file.parent_path());
    // What is replaced must not be lost to a crash before the new bytes are on the disk.
    write_file(file, bytes, /*durable=*/fs::exists(file));
  }
  return files.empty() ? fs::path() : files.back().first;
}

}  // namespace

ExitCode infer(const InferRequest& request, Communicator* comm) {
  if (request.ema && request.raw) fail_input("--ema and --raw exclude each other");
  if (request.count < 1) fail_input("--count must be at least 1, but is {}", request.count);
  std::optional<Checkpoint> checkpoint;
  if (names_a_run(request.source)) checkpoint = find_checkpoint(request.source);
  Recipe recipe = checkpoint ? recipe_of_checkpoint(*checkpoint, request)
                             : load_recipe(request.source, request.overrides);
  for (const std::string& note : replace_lost_models(recipe)) log::warning("{}", note);
  const TaskSpec& task = choose_task(recipe, request.task);
  const auto inputs = files_of_inputs(task, request.inputs);
  int64_t total = request.count;
  for (const auto& files : inputs) total *= std::ssize(files);
  check_result_files(task, inputs, request, total);
  const TableRecords records =
      checkpoint ? recorded_tables(*checkpoint) : adopt_trained_tables(recipe);
  state_sample_rates(recipe, records);

  if (comm != nullptr) set_up_machine(recipe.run, *comm);
  const at::Device device = comm != nullptr ? comm->device() : set_up_alone(recipe.run);
  const PythonSession python(recipe, checkpoint, /*take_new_code=*/false);
  in_turns(recipe, comm, [&] { python.load(); });
  for (const std::string& change : python.changes()) log::warning("{}", change);
  Networks networks;
  in_turns(recipe, comm,
           [&] { networks = load_task_networks(recipe, task, request, checkpoint, device); });
  const Statistics statistics = checkpoint ? read_statistics(*checkpoint) : Statistics();
  for (const InjectorSpec& spec : task.injectors) give_statistics(spec, statistics);
  const Runner runner(networks, device, recipe.run.scalar_type());
  TaskRunner task_runner(task, prepare_inputs(recipe, task, records), runner, request.seed,
                         recipe.run.steps - 1, recipe.run.transform_timeout());

  const Range mine =
      comm != nullptr ? partition(total, comm->rank(), comm->size()) : Range{0, total};
  int64_t failed = 0;
  fs::path last;
  Stopwatch since_shown;
  for (int64_t number = mine.begin; number < mine.end; ++number) {
    const WorkItem item = item_numbered(number, inputs, request.count);
    try {
      last =
          write_outputs(recipe, task, task_runner.run(item.files, item.sample), item, request.out);
    } catch (const InputError& error) {
      std::string text = error.what();
      const std::string files = describe_item(item);
      if (!text.starts_with(files)) text.insert(0, files + ": ");
      if (inputs.empty() || total == 1) throw InputError(text);
      log::write(log::Level::kError, text);
      ++failed;
    }
    if (since_shown.seconds() < 5) continue;
    since_shown = {};
    log::progress(fmt::format("{}% done", 100 * (number + 1 - mine.begin) / mine.size()));
  }
  if (comm != nullptr) {
    for (const int64_t count : comm->all_gather(std::exchange(failed, 0))) failed += count;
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
