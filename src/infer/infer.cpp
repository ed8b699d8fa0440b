#include "infer/infer.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"
#include "engine/delivered.h"
#include "engine/machine.h"
#include "engine/shared_fault.h"
#include "engine/statistics.h"
#include "engine/turns.h"
#include "infer/job.h"
#include "infer/job_hash.h"
#include "recipe/model_files.h"
#include "recipe/python_session.h"
#include "recipe/record.h"

namespace lockstep {
namespace {

std::string choose_task(const Recipe& recipe, const std::string& wanted) {
  std::vector<std::string> names;
  for (const auto& [name, task] : recipe.tasks) {
    if (wanted.empty() ? task.is_default || recipe.tasks.size() == 1 : name == wanted) return name;
    names.push_back(name);
  }
  if (names.empty()) fail_input("the recipe has no [infer.NAME] table, so there is no task to run");
  if (wanted.empty())
    fail_input("no task says default = true, so name one; {}", suggest("", names));
  fail_input("the recipe has no task '{}'; {}", wanted, suggest(wanted, names));
}

// Loads only the networks that the task calls. Plain calls get the weights that the run validated.
Networks load_task_networks(const Recipe& recipe, const TaskSpec& task, const InferRequest& request,
                            const std::optional<Checkpoint>& checkpoint, at::Device device) {
  if (!checkpoint && (request.ema || request.raw))
    fail_input("--ema and --raw choose among a run's weights, but {} is a recipe",
               request.source.string());
  std::vector<NetworkCall> calls;
  for (const InjectorSpec& spec : task.injectors) {
    for (const NetworkCall& call : spec.injector->calls()) calls.push_back(call);
  }
  return load_delivered_networks(recipe, calls, checkpoint, {request.ema, request.raw}, device);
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

Recipe recipe_of_source(const InferRequest& request, const std::optional<Checkpoint>& checkpoint) {
  return checkpoint ? recipe_of_checkpoint(*checkpoint, request)
                    : load_recipe(request.source, request.overrides);
}

// The command's window options are short for --set, once the task's name is known.
std::vector<std::string> window_overrides(const InferRequest& request, const Recipe& recipe,
                                          const std::string& task) {
  if (request.window.empty() && !recipe.tasks.at(task).window &&
      (!request.overlap.empty() || request.align))
    fail_input("--overlap and --align go with --window, since the task '{}' has no window", task);
  std::vector<std::string> overrides;
  const auto add = [&](const char* key, const std::string& value) {
    const std::string name =
        task.find_first_of(". ") == std::string::npos ? task : '"' + task + '"';
    if (!value.empty()) overrides.push_back(fmt::format("infer.{}.window.{}={}", name, key, value));
  };
  add("size", request.window);
  add("overlap", request.overlap);
  add("align", request.align ? std::to_string(*request.align) : "");
  return overrides;
}

// Conditions and schedules see the run's last step. Epochs of unknown length outlast them all.
int64_t last_step_of(const RunOptions& run) {
  constexpr int64_t kAfterAll = 1'000'000'000'000;
  return run.epochs && !run.epoch_items ? kAfterAll : run.steps - 1;
}

// Ranks meet only before and after their shares, and one share may take days longer than another.
void allow_long_waits(Communicator* comm) {
  constexpr double kWeekSeconds = 7 * 24 * 3600;
  if (comm != nullptr) comm->set_timeout(kWeekSeconds);
}

// Collective. No rank writes a result unless all may write theirs.
void check_all_may_write(const Work& work, Communicator* comm) {
  if (comm == nullptr) return work.check_may_write({0, work.size()});
  const Range mine = partition(work.size(), comm->rank(), comm->size());
  allow_long_waits(comm);
  throw_if_any_failed(*comm, capture_fault(*comm, [&] { work.check_may_write(mine); }));
}

ExitCode infer_with(const InferRequest& request, const std::optional<Checkpoint>& checkpoint,
                    Recipe& recipe, const std::string& name, Communicator* comm) {
  for (const std::string& note : replace_lost_models(recipe)) log::warning("{}", note);
  const TaskSpec& task = recipe.tasks.at(name);
  check_windows_suit_outputs(task);
  const Journal journal(request.out);
  Work work(task, request.inputs, request.count, request.out, journal);
  check_all_may_write(work, comm);
  const TableRecords records =
      checkpoint ? recorded_tables(*checkpoint) : adopt_trained_tables(recipe);
  state_sample_rates(recipe, records);

  if (comm != nullptr) {
    comm->set_timeout(recipe.run.timeout.seconds);
    set_up_machine(recipe.run, *comm);
  }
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
  const auto preparations = prepare_inputs(recipe, task, records);
  TaskRunner task_runner(task, preparations, runner, request.seed, last_step_of(recipe.run),
                         recipe.run.transform_timeout());

  allow_long_waits(comm);
  const bool is_root = comm == nullptr || comm->rank() == 0;
  uint64_t hash =
      is_root ? hash_of_job(request, checkpoint, recipe, name, preparations, networks) : 0;
  if (comm != nullptr) hash = comm->broadcast(hash);
  InferJob(recipe, task, task_runner, work, journal, hash, comm).run(request.overwrite);
  return ExitCode::kFinished;
}

}  // namespace

ExitCode infer(const InferRequest& request, Communicator* comm) {
  if (request.ema && request.raw) fail_input("--ema and --raw exclude each other");
  if (request.count < 1) fail_input("--count must be at least 1, but is {}", request.count);
  std::optional<Checkpoint> checkpoint;
  if (names_a_run(request.source)) {
    checkpoint = comm != nullptr ? find_same_checkpoint(request.source, *comm)
                                 : find_checkpoint(request.source);
  }
  // A --set of a window's other keys makes sense only beside the size that --window will give.
  InferRequest first_look = request;
  std::erase_if(first_look.overrides, [&](const std::string& setting) {
    return !request.window.empty() && matches_pattern("infer.*.window*=*", setting);
  });
  Recipe recipe = recipe_of_source(first_look, checkpoint);
  const std::string task = choose_task(recipe, request.task);
  if (const auto overrides = window_overrides(request, recipe, task); !overrides.empty()) {
    InferRequest windowed = request;
    windowed.overrides.insert(windowed.overrides.end(), overrides.begin(), overrides.end());
    recipe = recipe_of_source(windowed, checkpoint);
  }
  return infer_with(request, checkpoint, recipe, task, comm);
}

}  // namespace lockstep
