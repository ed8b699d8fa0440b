// This file does all that precedes the first step: the checks, the run folder and what to start
// from.
#include "train/train.h"

#include <fmt/ranges.h>

#include "core/file_system.h"
#include "core/log.h"
#include "core/status_lines.h"
#include "core/text.h"
#include "core/utf8.h"
#include "engine/machine.h"
#include "engine/shared_fault.h"
#include "engine/turns.h"
#include "recipe/classes.h"
#include "recipe/flow.h"
#include "recipe/preparation.h"
#include "recipe/python_session.h"
#include "recipe/record.h"
#include "recipe/resume.h"
#include "recipe/run_length.h"
#include "run/lineage.h"
#include "run/rescue_folder.h"
#include "train/loop.h"

namespace lockstep {
namespace {

// Rank 0 may have to watch a silent lock for this long.
constexpr double kLockSeconds = 35;

Recipe recipe_in_file(const TrainRequest& request) {
  fs::path file = request.recipe;
  if (file.empty() && is_run_folder(request.run)) {
    file = request.run / "recipe.toml";
  } else if (file.empty() && !request.from.empty()) {
    file = find_checkpoint(request.from, Verify::kManifest).recipe_file();
  } else if (file.empty()) {
    fail_input("{} is no run to resume; to start one, name its recipe", request.run.string());
  }
  return load_recipe(file, request.overrides);
}

Recipe recipe_of(const TrainRequest& request) {
  Recipe recipe = request.recipe_text ? load_recipe_text(*request.recipe_text, request.overrides)
                                      : recipe_in_file(request);
  if (recipe.phases.empty()) {
    fail_input("{} has no [[phases]], so there is nothing to train",
               request.recipe.empty() ? "the recipe" : request.recipe.string());
  }
  return recipe;
}

// A run must be able to read its own recipe back, and TOML holds only UTF-8.
void check_paths_are_text(const Node& node) {
  if (const auto* text = node.as<std::string>(); text != nullptr && !is_utf8(*text)) {
    fail_input("{}: the path {} is not UTF-8, so the run could not record it; rename its folder",
               node.origin.place, *text);
  }
  if (const auto* items = node.as<Node::Array>()) {
    for (const Node& item : *items) check_paths_are_text(item);
  } else if (const auto* entries = node.as<Node::Table>()) {
    // A run names its copy of a model by a relative path.
    const bool is_copy = node.find("copied_from") != nullptr;
    for (const auto& [key, value] : *entries) {
      if (!is_copy || key != "file") check_paths_are_text(value);
    }
  }
}

// A resumed run goes on keeping and validating what it did, unless the recipe says otherwise.
Recipe recipe_to_resume(TrainRequest request, const Checkpoint& checkpoint) {
  Recipe recipe = recipe_of(request);
  const std::vector<std::string> settings = is_run_folder(request.run)
                                                ? retention_left_out(recipe, request.run)
                                                : std::vector<std::string>();
  if (!settings.empty()) {
    log::info("Keeping the run's {}", fmt::join(settings, " and "));
    request.overrides.insert(request.overrides.end(), settings.begin(), settings.end());
    recipe = recipe_of(request);
  }
  for (auto& [name, spec] : recipe.networks) {
    if (spec.ema.enabled && !spec.ema.deliver && checkpoint.has(ema_file_name(name)))
      spec.ema.delivered = delivers_average(checkpoint, name);
  }
  return recipe;
}

DataTables tables_of(const TrainRequest& request, const Recipe& recipe,
                     const std::optional<Checkpoint>& own) {
  if (own) return tables_as_trained(recipe, *own);
  if (request.from.empty()) return tables_for_new_run(recipe);
  return tables_for_new_run(recipe, find_checkpoint(request.from, Verify::kManifest));
}

struct Start {
  std::optional<RunFolder> folder;  // Only rank 0 holds the run folder.
  std::optional<Checkpoint> checkpoint;
  bool from_another_run = false;
};

// Collective. Rank 0 takes the folder and verifies the checkpoint for all.
void find_start(const TrainRequest& request, const RunOptions& run, Communicator& comm,
                Start& start) {
  std::string folder;
  if (comm.rank() == 0) {
    start.folder.emplace(request.run);
    RescueFolder::remove_all(request.run);
    check_for_lost_checkpoints(request.run, !request.from.empty());
    if (const auto newest = newest_checkpoint(request.run, Verify::kAllFiles)) {
      if (!request.from.empty()) check_began_from(request.run, request.from);
      folder = fs::absolute(newest->folder);
    } else if (!request.from.empty()) {
      folder = fs::absolute(find_checkpoint(request.from).folder);
      start.from_another_run = true;
    }
  }
  comm.set_timeout(run.timeout.seconds + kLockSeconds);
  std::tie(folder, start.from_another_run) =
      comm.broadcast(std::pair(folder, start.from_another_run));
  comm.set_timeout(run.timeout.seconds);
  if (!folder.empty()) start.checkpoint = open_checkpoint(folder, Verify::kManifest);
}

void describe_run(const Recipe& recipe, const Dataset& data, const Engine& engine,
                  const Machine& machine, const Communicator& comm) {
  log::info("{} rank(s) on {} with {} thread(s) each; a step is {} micro-batch(es) of {}{}",
            comm.size(), comm.device().is_cpu() ? "the CPU" : "GPUs", machine.threads,
            recipe.run.micro_batches(), recipe.run.micro_batch,
            recipe.run.exact ? "; exact mode" : "");
  if (!recipe.data.empty()) log::info("{}", data.describe());
  if (recipe.run.epochs) {
    log::info("{} epoch(s) of {} items are {} steps", *recipe.run.epochs,
              format_count(data.training_items()), format_count(recipe.run.steps));
  }
  for (const auto& [name, network] : engine.networks()) {
    int64_t count = 0;
    for (const auto& [key, tensor] : network.network().parameters()) count += tensor.numel();
    log::info("{}: {} parameters{}", name, format_count(count),
              recipe.trains(name) ? "" : ", frozen");
  }
}

// Records whether the run is still one that exact mode vouches for.
void note_exactness(const Recipe& recipe, const Machine& machine, bool is_new, Progress& progress,
                    Reporter& reporter) {
  const bool exact =
      recipe.run.exact && (is_new || (progress.exact && progress.platform == machine.platform));
  if (progress.exact && !exact) {
    const std::string cause = recipe.run.exact
                                  ? fmt::format("it ran on \"{}\" and goes on on \"{}\"",
                                                progress.platform, machine.platform)
                                  : "run.exact is now off";
    log::warning("exactness ended at step {}: {}", progress.step, cause);
    reporter.event(progress.step, "exactness_ended", {{"cause", cause}});
  }
  progress.exact = exact;
  progress.platform = machine.platform;
}

// Whether a metric's values from now on can be compared with those that the checkpoint knows.
bool is_comparable(const Checkpoint& checkpoint, const Recipe& recipe, const Dataset& data,
                   const std::string& metric) {
  return !holds_out_other_items(checkpoint, data.records()) &&
         recipe.measures_alike(load_recipe(checkpoint.recipe_file()), metric);
}

// Returns the recipe's accepted changes, or nullopt if the run is already finished.
std::optional<std::vector<std::string>> changes_to_take(const TrainRequest& request,
                                                        const Start& start, const Recipe& recipe,
                                                        const ModelFiles& models,
                                                        const Dataset& data) {
  if (!start.checkpoint) return std::vector<std::string>();
  const Continuation own =
      request.accept_changes ? Continuation::kAcceptChanges : Continuation::kResume;
  std::vector<std::string> changes =
      check_changes(*start.checkpoint, recipe, models, data.identities(),
                    start.from_another_run ? Continuation::kFromAnotherRun : own, data.records());
  const Progress& progress = start.checkpoint->progress;
  if (progress.validation_pending) return changes;
  if (!start.from_another_run && has_stopped_early(recipe.tree, progress) &&
      is_comparable(*start.checkpoint, recipe, data, progress.early_stop->metric)) {
    // A patience that has only now been lowered goes through the loop, which records the end.
    const fs::path file = request.run / "recipe.toml";
    if (!path_exists(file) || !has_stopped_early(parse_toml(read_file(file)), progress))
      return changes;
    log::info("{} is finished: it stopped early at step {}. To train on, raise {}.",
              request.run.string(), progress.step, "run.early_stop.patience");
    return std::nullopt;
  }
  const RunOptions& run = recipe.run;
  if (progress.step < run.steps) return changes;
  if (start.from_another_run) {
    fail_input("--from {} is at step {}, so with {} = {} nothing would be trained; raise it",
               request.from.string(), progress.step, run.length_key(), run.length_text());
  }
  log::info("{} is finished, at step {}. To train on, raise {}.", request.run.string(),
            progress.step, run.length_key());
  return std::nullopt;
}

// Drops the best values of validations that later ones cannot be compared with.
void restart_comparisons(const Start& start, const Recipe& recipe, const Dataset& data,
                         Progress& progress) {
  if (start.from_another_run) {
    progress.best.reset();
    progress.kept_steps.clear();
    progress.early_stop.reset();
  }
  if (!start.checkpoint) return;
  const auto differs = [&](const std::string& metric) {
    return !is_comparable(*start.checkpoint, recipe, data, metric);
  };
  if (progress.best && differs(progress.best->metric)) {
    progress.kept_steps.insert(progress.best->step);
    progress.best.reset();
  }
  if (progress.early_stop && differs(progress.early_stop->metric)) progress.early_stop.reset();
  for (const PhaseSpec& phase : recipe.phases) {
    const auto plateau = progress.plateaus.find(phase.name);
    const auto metric = phase.schedule ? phase.schedule->metric() : std::nullopt;
    if (plateau != progress.plateaus.end() && differs(metric.value_or("")))
      plateau->second.best.reset();
  }
}

// A new run owes nothing to the logs of the one that it starts from, and cannot go back into it.
void leave_parent_behind(Progress& progress) {
  if (std::exchange(progress.unreported, false)) progress.unlogged.clear();
  progress.audited.reset();
  progress.bad_blocks.clear();
}

void report_start(const TrainRequest& request, const Start& start, int64_t step,
                  const std::vector<std::string>& changes, MetricFields facts, Reporter& reporter) {
  if (!start.checkpoint) return reporter.event(step, "start", facts);
  log::info("{} after step {}, from {}", start.from_another_run ? "Starting" : "Resuming", step,
            start.checkpoint->folder.string());
  facts.emplace_back("from", start.checkpoint->folder.string());
  if (start.from_another_run) {
    for (auto& fact : describe_origin(request.from, *start.checkpoint))
      facts.push_back(std::move(fact));
  }
  reporter.event(step, "resume", facts);
  if (changes.empty()) return;
  log::info("Taking these changes:\n  {}", fmt::join(changes, "\n  "));
  reporter.event(step, "changes", {{"changes", changes}});
}

ExitCode start_and_train(const TrainRequest& request, Communicator& comm, Start& start) {
  // This is only a first look, since the checks that need no folder must not make or lock one.
  const std::optional<Checkpoint> own = peek_at_checkpoint(request.run);
  Recipe recipe = own ? recipe_to_resume(request, *own) : recipe_of(request);
  const bool branches = !own && !request.from.empty();
  inherit_preparation(recipe, branches ? find_checkpoint(request.from, Verify::kManifest) : own);
  check_paths_are_text(recipe.tree);
  recipe.run.check_ranks(comm.size());
  comm.set_timeout(recipe.run.timeout.seconds);
  check_trackers(recipe, comm);
  const Machine machine = set_up_machine(recipe.run, comm);
  Dataset data(tables_of(request, recipe, own));
  settle_run_length(recipe, &data);
  std::optional<ProfiledSteps> profiled;
  if (!request.profile.empty()) profiled = ProfiledSteps::parse(request.profile, recipe.run.steps);
  const std::vector<StepInfo> step_kinds = check_recipe_on_data(recipe, data);

  find_start(request, recipe.run, comm, start);
  const ModelFiles models(recipe, request.run, start.checkpoint, request.accept_changes);
  const auto changes = changes_to_take(request, start, recipe, models, data);
  if (!changes) return ExitCode::kFinished;

  const bool takes_changes = request.accept_changes || start.from_another_run;
  const PythonSession python(recipe, start.checkpoint, takes_changes);
  in_turns(recipe, &comm, [&] { python.load(); });
  data.start_transforms(machine.loader_threads, recipe.run.transform_timeout());
  Engine engine(recipe, data, comm, step_kinds, start.checkpoint, takes_changes);
  Progress& progress = engine.progress();
  restart_comparisons(start, recipe, data, progress);
  if (start.from_another_run) leave_parent_behind(progress);
  // Steps that were made without audits are taken on trust.
  progress.audited = recipe.run.audit_period() > 0
                         ? std::optional(progress.audited.value_or(progress.step))
                         : std::nullopt;
  comm.barrier();  // Every rank has read the checkpoint, and has no objection.
  if (start.folder) {
    models.keep_in(*start.folder, recipe.tree);
    python.keep_in(*start.folder);
    const bool resumes = start.checkpoint && !start.from_another_run;
    start.folder->begin(resumes || progress.step == 0 ? progress.step : -1, to_toml(recipe.tree),
                        progress.unreported);
    engine.keep_frozen_in(*start.folder, resumes);
    tell_supervisor("step", std::to_string(progress.step));
  }
  if (recipe.uses_python) await_start_up(recipe, &comm);
  for (const std::string& note : models.notes()) log::warning("{}", note);
  if (profiled && profiled->last <= progress.step)
    log::warning("--profile {} records nothing: the run is at step {}", request.profile,
                 progress.step);

  Reporter reporter(recipe, comm, start.folder ? &start.folder->metrics() : nullptr);
  describe_run(recipe, data, engine, machine, comm);
  report_start(request, start, progress.step, *changes,
               {{"ranks", int64_t{comm.size()}}, {"steps", recipe.run.steps}}, reporter);
  if (const std::vector<std::string> of_code = python.changes(); !of_code.empty()) {
    for (const std::string& change : of_code) log::warning("{}", change);
    reporter.event(progress.step, "code_changed", {{"changes", of_code}});
  }
  note_exactness(recipe, machine, !start.checkpoint || progress.step == 0, progress, reporter);

  TrainingLoop loop(
      recipe, data, comm, engine, reporter,
      {request.run, start.folder ? &*start.folder : nullptr,
       start.checkpoint && !start.from_another_run, machine.loader_threads, profiled, job_began()});
  return loop.run(request.stop_at);
}

}  // namespace

ExitCode train(const TrainRequest& request, Communicator& comm) {
  comm.set_activity("start-up");
  if (request.stop_at && *request.stop_at < 0)
    fail_input("--stop-at must not be negative, but is {}", *request.stop_at);
  if (comm.rank() == 0) tell_supervisor("run", fs::absolute(request.run).string());
  const LauncherPause pause;
  Start start;
  ExitCode code = ExitCode::kFailed;
  explain_lack_of_memory([&] { code = start_and_train(request, comm, start); });
  start.folder.reset();
  // An mpirun that has had TERM passes on little of what is said after the pause.
  if (comm.rank() == 0 && code == ExitCode::kContinue)
    tell_supervisor("ended", std::to_string(static_cast<int>(code)));
  comm.barrier();  // Once a rank leaves, mpirun may kill the one that holds the lock.
  return code;
}

}  // namespace lockstep
