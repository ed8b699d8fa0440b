#include "tools/eval.h"

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "engine/machine.h"
#include "engine/shared_fault.h"
#include "engine/statistics.h"
#include "engine/turns.h"
#include "engine/validation.h"
#include "models/python/python_network.h"
#include "pipeline/metrics/bootstrap.h"
#include "pipeline/metrics/class_metric.h"
#include "recipe/changes.h"
#include "recipe/flow.h"
#include "recipe/model_files.h"
#include "recipe/python_session.h"
#include "recipe/record.h"
#include "tools/eval_data.h"
#include "tools/eval_predictions.h"

namespace lockstep {
namespace {

using EvalJson = nlohmann::ordered_json;

constexpr int64_t kMostResamples = 1'000'000;
// A whole matrix of this many classes has four million numbers.
constexpr size_t kMostMatrixClasses = 2000;
// Ranks meet only at the end, which those with the shortest items reach long before the others.
constexpr double kLeastEvalTimeout = 3600;

bool has_batch_losses(const Recipe& recipe) {
  return std::ranges::any_of(recipe.phases, [](const PhaseSpec& phase) {
    return phase.condition.in_eval() && std::ranges::any_of(phase.losses, [](const LossSpec& spec) {
             return spec.condition.in_eval() && spec.spans_batch();
           });
  });
}

// There are no steps here, so a micro-batch need not divide the batch, unless a loss spans that.
Recipe load_with_any_micro_batch(const EvalRequest& request,
                                 const std::optional<Checkpoint>& checkpoint) {
  const auto load = [&](const std::vector<std::string>& overrides) {
    if (request.recipe_text) return load_recipe_text(*request.recipe_text, overrides);
    return load_recipe(checkpoint ? checkpoint->recipe_file() : request.source, overrides);
  };
  constexpr std::string_view kMicroBatch = "run.micro_batch=";
  std::vector<std::string> matched = request.overrides;
  for (const std::string& setting : request.overrides) {
    if (setting.starts_with(kMicroBatch))
      matched.push_back("run.batch=" + setting.substr(kMicroBatch.size()));
  }
  Recipe recipe = load(matched);
  if (matched != request.overrides && has_batch_losses(recipe)) return load(request.overrides);
  return recipe;
}

Recipe recipe_to_evaluate(const EvalRequest& request, const std::optional<Checkpoint>& checkpoint) {
  Recipe recipe = load_with_any_micro_batch(request, checkpoint);
  if (!checkpoint) return recipe;
  std::vector<std::string> unread;
  for (const std::string& name : checkpoint->networks()) {
    for (const char* key : {"weights*", "ema*"})
      unread.push_back(fmt::format("networks.{}.{}", name, key));
    if (recipe.networks.contains(name))
      recipe.networks.at(name).ema.delivered = delivers_average(*checkpoint, name);
  }
  for (const RecipeChange& change :
       recipe_changes(load_recipe(checkpoint->recipe_file()).tree, recipe.tree)) {
    if (!matches_any(unread, change.key)) continue;
    fail_input(
        "--set changes {}, but the weights are the run's. --ema and --raw choose among them; for "
        "others, name a recipe",
        change.key);
  }
  return recipe;
}

// What one validation runs.
struct ValidationWork {
  std::vector<const InjectorSpec*> injectors;
  std::vector<NetworkCall> calls;
  bool has_losses = false;
};

ValidationWork work_of_validation(const Recipe& recipe, StepInfo when) {
  ValidationWork work;
  const auto add_calls = [&](const Operation& operation) {
    for (const NetworkCall& call : operation.calls()) work.calls.push_back(call);
  };
  const auto add_injectors = [&](const std::vector<InjectorSpec>& specs) {
    for (const InjectorSpec& spec : specs) {
      if (spec.condition.holds_at(when)) add_calls(*work.injectors.emplace_back(&spec)->injector);
    }
  };
  for (const PhaseSpec& phase : recipe.phases) {
    if (!phase.condition.holds_at(when)) continue;
    add_injectors(phase.injectors);
    for (const LossSpec& spec : phase.losses) {
      if (!spec.condition.holds_at(when)) continue;
      add_calls(*spec.loss);
      work.has_losses = true;
    }
  }
  for (const auto& [name, spec] : recipe.metrics) {
    if (spec.condition.holds_at(when)) {
      add_injectors(spec.injectors);
    } else {
      log::warning("metrics.{} is left out, since it starts at step {}", name,
                   spec.condition.after);
    }
  }
  return work;
}

EvalJson describe_classes(const ClassResults& results, std::span<const std::string> names) {
  EvalJson json = {{"rows", EvalJson::array()}};
  std::map<int64_t, size_t> places;
  for (const auto& [number, row] : results.rows) {
    EvalJson line = {{"class", class_name(names, number)}, {"support", row.support}};
    for (size_t i = 0; i < row.values.size(); ++i) line[results.columns[i]] = row.values[i];
    places[number] = json["rows"].size();
    json["rows"].push_back(std::move(line));
  }
  if (results.confusion.empty()) return json;
  const bool is_whole = places.size() <= kMostMatrixClasses;
  std::vector<std::vector<int64_t>> matrix;
  if (is_whole) matrix.assign(places.size(), std::vector<int64_t>(places.size()));
  for (const auto& [target, predicted, count] : results.confusion) {
    if (!places.contains(predicted)) continue;  // It is the label that is ignored.
    if (is_whole) {
      matrix[places.at(target)][places.at(predicted)] = count;
    } else {
      matrix.push_back({static_cast<int64_t>(places.at(target)),
                        static_cast<int64_t>(places.at(predicted)), count});
    }
  }
  json[is_whole ? "confusion" : "confusion_cells"] = matrix;
  return json;
}

// The loss counts each crop and may log under another name, and then the two accuracies differ.
void name_implied_accuracy(Validation& validation) {
  for (MeasuredSet& set : validation.sets) {
    if (!set.is_implied) continue;
    const double value = value_of(*set.metric, set.results);
    const auto logged = validation.values.find(set.key);
    if (std::isnan(value)) continue;
    if (logged != validation.values.end() && std::abs(logged->second - value) < 1e-6) continue;
    set.key = "validation/item_accuracy";
    validation.values[set.key] = value;
  }
}

void add_intervals_and_classes(const Validation& validation, std::optional<int64_t> resamples,
                               EvalJson& json) {
  EvalJson intervals = EvalJson::object();
  EvalJson classes = EvalJson::object();
  for (const MeasuredSet& set : validation.sets) {
    if (set.results.empty() || std::ranges::any_of(set.results, &ItemResult::has_nan)) continue;
    with_error_place(set.where, [&] {
      // One key for all gives two runs on the same items the same resamples.
      const auto interval =
          bootstrap_interval(*set.metric, set.results, Key(0).fold("bootstrap"), resamples);
      if (interval) {
        intervals[set.key] = {
            {"low", interval->low}, {"high", interval->high}, {"resamples", interval->resamples}};
      } else if (!resamples && set.metric->affordable_resamples(set.results) < kFewestResamples) {
        log::info("{} has no interval, since that would take long; --resamples 200 asks for one",
                  set.key);
      }
      if (const auto found = set.metric->by_class(set.results))
        classes[set.key] = describe_classes(*found, set.class_names);
    });
  }
  json["confidence"] = kConfidence;
  json["intervals"] = std::move(intervals);
  json["classes"] = std::move(classes);
}

EvalJson describe_source(const Recipe& recipe, const std::optional<Checkpoint>& checkpoint,
                         const Networks& networks, WeightsChoice choice) {
  EvalJson json = EvalJson::object();
  if (!checkpoint) return json;
  json["checkpoint"] = fs::absolute(checkpoint->folder).string();
  json["step"] = checkpoint->progress.step;
  for (const auto& [name, network] : networks)
    json["weights"][name] = takes_average(recipe, *checkpoint, name, choice) ? "ema" : "raw";
  return json;
}

// Collective. A factory or a script may have drawn other weights on each rank.
void take_first_ranks_modules(Networks& networks, Communicator& comm) {
  for (auto& [name, network] : networks) {
    if (network.python() != nullptr) comm.broadcast_from_root(network.python()->all_tensors());
  }
}

// Collective. Rank 0 has the items, so it describes them for all.
Evaluation conclude(const EvalRequest& request, Validation validation, EvalJson json,
                    const EvalJson& source, Communicator& comm) {
  Evaluation found;
  const RankFault fault = capture_fault(comm, [&] {
    if (comm.rank() != 0) return;
    name_implied_accuracy(validation);
    if (!request.predictions.empty()) write_predictions(request.predictions, validation.sets);
    for (const auto& [key, value] : validation.values) json[key] = value;
    json.update(source);
    add_intervals_and_classes(validation, request.resamples, json);
    found = {validation.values, json.dump(-1, ' ', false, EvalJson::error_handler_t::replace)};
  });
  throw_if_any_failed(comm, fault);
  return {comm.broadcast(found.values), comm.broadcast(found.json)};
}

Evaluation run_evaluation(const EvalRequest& request, Communicator& comm) {
  std::optional<Checkpoint> checkpoint;
  if (!request.recipe_text && names_a_run(request.source))
    checkpoint = find_same_checkpoint(request.source, comm);
  Recipe recipe = recipe_to_evaluate(request, checkpoint);
  for (const std::string& note : replace_lost_models(recipe)) log::warning("{}", note);
  const int64_t steps_done = checkpoint ? checkpoint->progress.step : recipe.run.steps;
  const StepInfo when = validation_pass(recipe, steps_done, 0, 0).when;
  const ValidationWork work = work_of_validation(recipe, when);
  if (!work.has_losses && recipe.metrics.empty())
    fail_input("the recipe has no loss and no [metrics.NAME] table, so nothing can be measured");
  const std::vector<std::string> chosen = choose_eval_data(recipe, checkpoint, request.data);

  comm.set_timeout(recipe.run.timeout.seconds);
  const Machine machine = set_up_machine(recipe.run, comm);
  Dataset data(recipe.data);
  check_validation_flow(recipe, data.keys(), when.step);
  if (checkpoint) warn_of_other_data(*checkpoint, recipe, data);
  const PythonSession python(recipe, checkpoint, /*take_new_code=*/false);
  in_turns(recipe, &comm, [&] { python.load(); });
  for (const std::string& change : python.changes()) log::warning("{}", change);
  data.start_transforms(machine.loader_threads, recipe.run.transform_timeout());
  Networks networks;
  in_turns(recipe, &comm, [&] {
    networks =
        load_delivered_networks(recipe, work.calls, checkpoint, request.weights, comm.device());
  });
  if (!checkpoint) take_first_ranks_modules(networks, comm);
  const Statistics statistics = checkpoint ? read_statistics(*checkpoint) : Statistics();
  for (const InjectorSpec* spec : work.injectors) give_statistics(*spec, statistics);

  comm.set_activity("the evaluation");
  comm.set_timeout(std::max(recipe.run.timeout.seconds, kLeastEvalTimeout));
  const Runner runner(networks, comm.device(), recipe.run.scalar_type());
  Validation validation = validate_items(recipe, data, runner, comm, steps_done);
  if (!work.has_losses) validation.values.erase("validation/loss");
  int64_t items = 0;
  for (const std::string& table : chosen) items = std::max(items, validation.items[table]);
  const int64_t dropped = data.dropped_from_validation();
  if (dropped > 0) {
    log::warning(
        "{} item(s) are left out, being smaller than the crop; see the table's short_items",
        format_count(dropped));
  }
  return conclude(request, std::move(validation), {{"items", items}, {"left_out", dropped}},
                  describe_source(recipe, checkpoint, networks, request.weights), comm);
}

}  // namespace

Evaluation evaluate(const EvalRequest& request, Communicator& comm) {
  comm.set_activity("start-up");
  if (request.resamples && (*request.resamples < 0 || *request.resamples > kMostResamples)) {
    fail_input("--resamples must be from 0 to {}, but is {}", format_count(kMostResamples),
               *request.resamples);
  }
  if (!request.predictions.empty()) check_predictions_file(request.predictions);
  Evaluation found;
  explain_lack_of_memory([&] { found = run_evaluation(request, comm); });
  return found;
}

}  // namespace lockstep
