#include "recipe/recipe.h"

#include <algorithm>
#include <set>

#include "config/code.h"
#include "core/text.h"
#include "pipeline/metrics/metric.h"
#include "recipe/changes.h"
#include "recipe/source.h"

namespace lockstep {
namespace {

// Whether `metric` is the total loss or one loss, and the changes redefine a loss of `recipe` in
// it.
bool changes_loss(const Recipe& recipe, const std::vector<RecipeChange>& changes,
                  const std::string& metric) {
  const bool is_total = metric == "validation/loss";
  const auto is_changed = [&](const LossSpec& spec) {
    if (!spec.condition.in_eval() || !(is_total || metric.ends_with("/loss/" + spec.name)))
      return false;
    const std::string loss = spec.where.substr(spec.where.rfind(' ') + 1) + '.';
    return std::ranges::any_of(changes, [&](const RecipeChange& change) {
      if (change.rule == OnResume::kFree || change.key == loss + "every") return false;
      if (!is_total && change.key.starts_with(loss + "weight")) return false;
      return change.key.starts_with(loss) || loss.starts_with(change.key + '.');
    });
  };
  return std::ranges::any_of(recipe.phases, [&](const PhaseSpec& phase) {
    return phase.condition.in_eval() && std::ranges::any_of(phase.losses, is_changed);
  });
}

// Checks that the parts of a recipe name each other rightly.
class ReferenceCheck {
 public:
  ReferenceCheck(const Recipe& recipe, const Node& tree, Problems& problems)
      : recipe_(recipe), tree_(tree), problems_(problems) {}

  void run() {
    for (const auto& [name, network] : recipe_.networks) {
      check_name(network.where, name);
      const bool has_own = network.architecture->has_own_weights();
      if (has_own && network.weights && network.weights->random) {
        report(network.where,
               "starts from the weights in its file or from its factory, so they cannot be "
               "\"random\"; leave 'weights' out, or make a new model");
      }
      if (has_own || recipe_.trains(name) || network.weights) continue;
      const std::string advice = network.architecture->weights_advice();
      report(
          network.where,
          fmt::format("no phase trains it, so it needs 'weights': a file, a run or \"random\"{}{}",
                      advice.empty() ? "" : "; ", advice));
    }
    std::set<std::string> phase_names;
    for (const PhaseSpec& phase : recipe_.phases) {
      if (!phase_names.insert(phase.name).second) report(phase.where, "two phases have this name");
      for (const std::string& name : phase.trains) find_network(phase.where + ".trains", name);
      if (recipe_.run.shard_optimizer && phase.optimizer && !phase.optimizer->is_native())
        report(phase.where, "a Python optimiser cannot be sharded; turn run.shard_optimizer off");
      for (const LossSpec& spec : phase.losses) check_calls(spec.where, *spec.loss);
    }
    for (const InjectorSpec* spec : recipe_.all_injectors())
      check_calls(spec->where, *spec->injector);
    for (const auto& [name, sample] : recipe_.samples) {
      check_name(sample.where, name);
      check_like(sample.where, sample.like);
    }
    check_metrics();
    check_tasks();
    check_given_modules();
  }

 private:
  void report(const std::string& where, const std::string& message) {
    problems_.add(where + ": " + message);
  }

  void check_name(const std::string& where, const std::string& name) {
    try {
      check_plain_name(name);
    } catch (const InputError& error) {
      report(where, error.what());
    }
  }

  template <class Map>
  bool check_in(const std::string& where, const Map& map, const std::string& name,
                const char* what) {
    if (map.contains(name)) return true;
    std::vector<std::string> names;
    for (const auto& entry : map) names.push_back(entry.first);
    report(where, fmt::format("there is no {} '{}'; {}", what, name, suggest(name, names)));
    return false;
  }

  bool find_network(const std::string& where, const std::string& name) {
    used_.insert(name);
    return check_in(where, recipe_.networks, name, "network");
  }

  void check_like(const std::string& where, const std::string& table) {
    if (!table.empty()) check_in(where, recipe_.data, table, "data table");
  }

  void check_calls(const std::string& where, const Operation& operation) {
    for (const NetworkCall& call : operation.calls()) {
      if (!find_network(where, call.network) || !call.ema) continue;
      if (recipe_.networks.at(call.network).ema.enabled) continue;
      report(where,
             fmt::format("asks for averaged weights; set networks.{}.ema = true", call.network));
    }
  }

  // A misspelt name would leave a script's module untrained, beside the recipe's own network.
  void check_given_modules() {
    for (const auto& [name, network] : recipe_.networks) {
      const Node* given = tree_.find("networks")->find(name)->find("given");
      if (given == nullptr || given->text() != "true" || used_.contains(name)) continue;
      report("networks." + name,
             fmt::format("a module of this name was given, but the recipe never uses it; {}",
                         suggest(name, {used_.begin(), used_.end()})));
    }
  }

  void check_metrics() {
    for (const auto& [name, spec] : recipe_.metrics) {
      check_name(spec.where, name);
      check_like(spec.where, spec.table);
      if (name == "loss") report(spec.where, "validation/loss is taken; choose another name");
    }
  }

  void check_tasks() {
    bool has_default = false;
    for (const auto& [name, task] : recipe_.tasks) {
      if (task.is_default && std::exchange(has_default, true)) {
        report(task.where, "only one task may say default = true");
      }
      for (const auto& [key, input] : task.inputs) {
        if (input.like != InputSpec::kNoTable) check_like(task.where, input.like);
      }
      for (const auto& [key, output] : task.outputs) {
        check_name(task.where, key);
        check_like(task.where, output.like);
      }
    }
  }

  const Recipe& recipe_;
  const Node& tree_;
  Problems& problems_;
  std::set<std::string> used_;  // The networks that something trains or calls.
};

constexpr std::string_view kValidationPrefix = "validation/";

// Returns the [metrics] table's name of a key of the validation lines, or "" if it has none.
std::string metric_name(const Recipe& recipe, const std::string& key) {
  if (!key.starts_with(kValidationPrefix)) return "";
  const std::string name = key.substr(kValidationPrefix.size());
  return recipe.metrics.contains(name) ? name : "";
}

// A recipe for inference or evaluation alone has no use for a length or a batch.
void fill_in_unused_run(Node& tree) {
  const Node* phases = tree.find("phases");
  if (phases == nullptr && tree.find("run") == nullptr)
    tree.set("run", parse_toml("steps = 1\nbatch = 1\nmicro_batch = 1"));
  const auto trains = [](const Node& phase) { return phase.find("trains") != nullptr; };
  if (tree.find("metrics") == nullptr) return;
  if (phases != nullptr) {
    const auto* list = phases->as<Node::Array>();
    if (list != nullptr ? std::ranges::any_of(*list, trains) : trains(*phases)) return;
  }
  Node& run = tree.find("run") != nullptr ? *tree.find("run") : tree.set("run", Node());
  if (run.as<Node::Table>() == nullptr) return;
  const Node one(int64_t{1});
  if (run.find("steps") == nullptr && run.find("epochs") == nullptr) run.set("steps", one);
  if (run.find("micro_batch") == nullptr) run.set("micro_batch", one);
  if (run.find("batch") == nullptr) run.set("batch", *run.find("micro_batch"));
}

void tell_metrics_of_class_losses(const Recipe& recipe) {
  for (const PhaseSpec& phase : recipe.phases) {
    for (const LossSpec& loss : phase.losses) {
      const std::optional<ClassLabels> keys = loss.loss->class_labels();
      for (const auto& [name, spec] : recipe.metrics) {
        if (keys && spec.metric->target() == keys->labels)
          spec.metric->follow_class_loss(keys->ignored);
      }
    }
  }
}

}  // namespace

void Recipe::declare(Options& o) {
  o.add("run", run, "The length, the batch and the machinery of training.");
  o.add("data", data, "Each table gives the state its name as a key.").on_resume(OnResume::kRefuse);
  o.add("networks", networks, "The networks, by name.").on_resume(OnResume::kRefuse);
  o.add("phases", phases, "What one step does, in order.");
  o.add("metrics", metrics, "What each validation measures over its whole set, by name.")
      .on_resume(OnResume::kFree);
  o.add("infer", tasks, "The tasks of `lockstep infer`, by name.").on_resume(OnResume::kFree);
  o.add("samples", samples, "What each validation writes to samples/, by name.")
      .on_resume(OnResume::kFree);
  o.add("checkpoint", checkpoint, "When to save, and what to keep.").on_resume(OnResume::kFree);
  o.add("validation", validation, "When to validate.").on_resume(OnResume::kFree);
  o.add("log", log, "When to log.").on_resume(OnResume::kFree);
}

bool Recipe::trains(const std::string& network) const {
  return std::ranges::any_of(phases, [&](const PhaseSpec& phase) {
    return std::ranges::count(phase.trains, network) > 0;
  });
}

Recipe::ValidationCalls Recipe::validation_calls(const std::string& network) const {
  ValidationCalls calls;
  for (const PhaseSpec& phase : phases) {
    for (const auto& [entry, operation] : phase.operations()) {
      if (!phase.condition.in_eval() || !entry->condition.in_eval()) continue;
      for (const NetworkCall& call : operation->calls()) {
        if (call.network == network) (call.ema ? calls.averaged : calls.plain) = true;
      }
    }
  }
  return calls;
}

bool Recipe::validates() const {
  return validation.every > 0 && std::ranges::any_of(data, [](const auto& table) {
           return table.second.validation.is_set();
         });
}

std::string Recipe::mode_of(const std::string& metric) const {
  const std::string name = metric_name(*this, metric);
  if (name.empty()) return usual_mode_of(metric);
  const MetricSpec& spec = metrics.at(name);
  if (const auto mode = spec.metric->mode()) return *mode;
  fail_input(R"({}: the run follows it, so it must say which is better: mode = "min" or "max")",
             spec.where);
}

bool Recipe::measures_alike(const Recipe& earlier, const std::string& metric) const {
  const std::string name = metric_name(*this, metric);
  if (name != metric_name(earlier, metric)) return false;
  if (name.empty()) {
    const std::vector<RecipeChange> changes = recipe_changes(earlier.tree, tree);
    return !changes_loss(earlier, changes, metric) && !changes_loss(*this, changes, metric);
  }
  return std::ranges::all_of(
      recipe_changes(*earlier.tree.find("metrics")->find(name), *tree.find("metrics")->find(name)),
      [](const RecipeChange& change) {
        return change.key.ends_with("code_folder") || change.key == "after" || change.key == "mode";
      });
}

std::set<std::string> Recipe::keys_read() const {
  std::set<std::string> keys;
  const auto add = [&](const Operation& operation) {
    for (int64_t step = 0; step < operation.period(); ++step) {
      for (const std::string& key : operation.inputs(step)) keys.insert(key);
    }
  };
  for (const PhaseSpec& phase : phases) {
    for (const auto& [entry, operation] : phase.operations()) add(*operation);
  }
  for (const auto& [name, spec] : metrics) {
    for (const InjectorSpec& injector : spec.injectors) add(*injector.injector);
    keys.insert({spec.metric->prediction(), spec.metric->target()});
  }
  return keys;
}

std::vector<const InjectorSpec*> Recipe::all_injectors() const {
  std::vector<const InjectorSpec*> all;
  const auto add = [&](const std::vector<InjectorSpec>& specs) {
    for (const InjectorSpec& spec : specs) all.push_back(&spec);
  };
  for (const PhaseSpec& phase : phases) add(phase.injectors);
  for (const auto& [name, metric] : metrics) add(metric.injectors);
  for (const auto& [name, sample] : samples) add(sample.injectors);
  for (const auto& [name, task] : tasks) add(task.injectors);
  return all;
}

std::optional<int64_t> Recipe::sample_rate() const {
  std::set<int64_t> rates;
  for (const auto& [name, table] : data) {
    if (table.sample_rate) rates.insert(*table.sample_rate);
  }
  for (const InjectorSpec* spec : all_injectors()) {
    if (const auto rate = spec->injector->sample_rate()) rates.insert(*rate);
  }
  return rates.size() == 1 ? std::optional(*rates.begin()) : std::nullopt;
}

Recipe read_recipe(Node tree) {
  fill_in_unused_run(tree);
  Recipe recipe;
  Problems problems;
  read_option(tree, Place{problems, ""}, recipe);
  problems.throw_if_any();
  ReferenceCheck(recipe, tree, problems).run();
  problems.throw_if_any();
  for (auto& [name, network] : recipe.networks) {
    // A recipe that compares the two, as a mean teacher does, needs its plain calls to stay raw.
    const Recipe::ValidationCalls calls = recipe.validation_calls(name);
    network.ema.delivered =
        network.ema.enabled && network.ema.deliver.value_or(!(calls.averaged && calls.plain));
  }
  for (const PhaseSpec& phase : recipe.phases) {
    if (phase.optimizer) phase.optimizer->use_aten = !recipe.run.tuned;
  }
  tell_metrics_of_class_losses(recipe);
  recipe.uses_python = !code_uses(tree).empty();
  recipe.tree = std::move(tree);
  return recipe;
}

Recipe load_recipe(const fs::path& recipe, const std::vector<std::string>& overrides) {
  Node tree = load_recipe_tree(recipe, overrides);
  inherit_network_options(tree);
  Recipe read = read_recipe(std::move(tree));
  if (read.phases.empty() && read.tasks.empty() && read.networks.empty() && read.data.empty()) {
    fail_input("the recipe {} is empty: it has no [[phases]], [infer], [networks] or [data]",
               recipe.string());
  }
  return read;
}

Recipe load_recipe_text(const std::string& text, const std::vector<std::string>& overrides) {
  Node tree = complete_recipe_tree(parse_toml(text, "<recipe>", fs::current_path()), overrides);
  inherit_network_options(tree);
  return read_recipe(std::move(tree));
}

}  // namespace lockstep
