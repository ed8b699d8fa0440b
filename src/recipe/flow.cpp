#include "recipe/flow.h"

#include <algorithm>
#include <numeric>

#include "core/text.h"
#include "pipeline/metrics/metric.h"

namespace lockstep {
namespace {

// Bounds the search where periods with no common factor multiply up.
constexpr int64_t kLongestCycle = 2'000'000;

// Finds the first step of each distinct combination of conditions that hold and of positions in the
// operations' periods.
std::vector<StepInfo> distinct_steps(const Recipe& recipe, bool training) {
  std::vector<const StepCondition*> conditions;
  std::set<int64_t> periods;
  for (const PhaseSpec& phase : recipe.phases) {
    conditions.push_back(&phase.condition);
    for (const auto& [entry, operation] : phase.operations()) {
      conditions.push_back(&entry->condition);
      periods.insert(operation->period());
    }
  }
  for (const auto& [name, sample] : recipe.samples) {
    for (const InjectorSpec& spec : sample.injectors) conditions.push_back(&spec.condition);
  }
  for (const auto& [name, metric] : recipe.metrics) {
    conditions.push_back(&metric.condition);
    for (const InjectorSpec& spec : metric.injectors) conditions.push_back(&spec.condition);
  }
  std::set<int64_t> starts = {0, recipe.run.steps};
  int64_t cycle = 1;
  const auto extend_cycle = [&](int64_t period) {
    cycle = std::min(std::lcm(cycle, std::min(period, kLongestCycle)), kLongestCycle);
  };
  for (const int64_t period : periods) extend_cycle(period);
  for (const StepCondition* condition : conditions) {
    if (training) extend_cycle(condition->every);
    starts.insert({condition->after, condition->before.value_or(0)});
  }

  std::vector<StepInfo> step_kinds;
  std::set<std::vector<int64_t>> seen;
  std::vector<int64_t> signature;
  for (auto start = starts.begin(); start != starts.end(); ++start) {
    const int64_t end = std::next(start) == starts.end() ? INT64_MAX : *std::next(start);
    for (int64_t step = *start; step < end && step - *start < cycle; ++step) {
      signature.clear();
      for (const StepCondition* condition : conditions)
        signature.push_back(condition->holds_at({step, training}) ? 1 : 0);
      for (const int64_t period : periods) signature.push_back(step % period);
      if (seen.insert(signature).second) step_kinds.push_back({step, training});
    }
  }
  return step_kinds;
}

class FlowCheck {
 public:
  FlowCheck(const Recipe& recipe, const std::vector<std::string>& data_keys)
      : recipe_(recipe), data_keys_(data_keys.begin(), data_keys.end()) {}

  /// Returns whether every key that the step reads was there.
  bool follow_step(StepInfo when, bool with_samples = true) {
    when_ = when;
    sound_ = true;
    context_ =
        fmt::format("{}at step {}", when.training ? "" : "in validation ", format_count(when.step));
    keys_ = data_keys_;
    for (const PhaseSpec& phase : recipe_.phases) {
      if (!phase.condition.holds_at(when)) continue;
      follow(phase.injectors, phase.condition.after, data_keys_);
      for (const LossSpec& spec : phase.losses) {
        if (spec.condition.holds_at(when)) need(spec, *spec.loss, phase.condition.after);
      }
    }
    if (!when.training) follow_metrics();
    if (!when.training && with_samples) follow_samples();
    return sound_;
  }

  void follow_task(const TaskSpec& task) {
    when_ = {recipe_.run.steps - 1, false};
    context_ = "in this task";
    const std::vector<std::string> inputs = task_input_keys(task);
    keys_ = {inputs.begin(), inputs.end()};
    follow(task.injectors, 0, {});
    for (const auto& [name, output] : task.outputs) {
      need_key(task.where + ".outputs." + name, output.key_or(name), 0);
    }
  }

  void throw_if_any() const { problems_.throw_if_any(); }

 private:
  void follow(const std::vector<InjectorSpec>& specs, int64_t after,
              const std::set<std::string>& fixed) {
    for (const InjectorSpec& spec : specs) {
      if (!spec.condition.holds_at(when_)) continue;
      need(spec, *spec.injector, after);
      for (const std::string& key : spec.injector->outputs()) {
        keys_.insert(key);
        if (!fixed.contains(key) || !reported_.emplace(spec.where, "=" + key).second) continue;
        problems_.add(fmt::format("{}: writes '{}', which is a data key; choose another 'out'",
                                  spec.where, key));
      }
    }
  }

  void follow_metrics() {
    const std::set<std::string> after_phases = keys_;
    for (const auto& [name, spec] : recipe_.metrics) {
      if (!spec.condition.holds_at(when_)) continue;
      follow(spec.injectors, spec.condition.after, data_keys_);
      for (const std::string& key : {spec.metric->prediction(), spec.metric->target()})
        need_key(spec.where, key, spec.condition.after);
      keys_ = after_phases;
    }
  }

  void follow_samples() {
    const std::set<std::string> after_phases = keys_;
    for (const auto& [name, sample] : recipe_.samples) {
      keys_ = after_phases;
      follow(sample.injectors, 0, {});
      // A sample whose key is made under a condition is written whenever the key is there.
      const std::string key = sample.key_or(name);
      if (maker_of(key) == nullptr) need_key(sample.where, key, 0);
    }
  }

  void need(const RecipeEntry& entry, const Operation& operation, int64_t phase_after) {
    for (const std::string& key : operation.inputs(when_.step)) {
      need_key(entry.where, key, std::max(entry.condition.after, phase_after));
    }
  }

  void need_key(const std::string& where, const std::string& key, int64_t starts_at) {
    if (keys_.contains(key)) return;
    sound_ = false;
    // A key may be missing after the last step, unless its reader starts only then.
    if (when_.step >= recipe_.run.steps && starts_at < recipe_.run.steps) return;
    if (!reported_.emplace(where, key).second) return;
    const InjectorSpec* maker = maker_of(key);
    const std::string hint =
        maker != nullptr
            ? fmt::format("{} makes it, but later or under another condition", maker->where)
            : suggest(key, {keys_.begin(), keys_.end()});
    problems_.add(
        fmt::format("{}: reads '{}', which nothing has made {}; {}", where, key, context_, hint));
  }

  const InjectorSpec* maker_of(const std::string& key) const {
    for (const PhaseSpec& phase : recipe_.phases) {
      for (const InjectorSpec& spec : phase.injectors) {
        if (std::ranges::count(spec.injector->outputs(), key) > 0) return &spec;
      }
    }
    return nullptr;
  }

  const Recipe& recipe_;
  std::set<std::string> data_keys_;
  std::set<std::string> keys_;
  StepInfo when_;
  std::string context_;  // The words by which a message names `when_`.
  bool sound_ = true;
  std::set<std::pair<std::string, std::string>> reported_;
  Problems problems_;
};

// Throws now, and not at the first validation, if the run follows a metric of no known direction.
void settle_modes(const Recipe& recipe) {
  const auto mode_of = [&](const std::string& metric) { return recipe.mode_of(metric); };
  if (const auto& best = recipe.checkpoint.best; best && !best->mode) mode_of(best->metric);
  if (const auto& stop = recipe.run.early_stop; stop && !stop->mode) mode_of(stop->metric);
  for (const PhaseSpec& phase : recipe.phases) {
    if (phase.schedule) phase.schedule->settle_mode(mode_of);
  }
}

}  // namespace

std::vector<StepInfo> check_data_flow(const Recipe& recipe,
                                      const std::vector<std::string>& data_keys, bool validates) {
  FlowCheck check(recipe, data_keys);
  std::vector<StepInfo> sound;
  for (const bool training : {true, false}) {
    // Without a validation the metrics are still there for `eval`.
    if (!training && !validates && recipe.metrics.empty()) break;
    for (const StepInfo when : distinct_steps(recipe, training)) {
      if (check.follow_step(when, validates) && (training || validates)) sound.push_back(when);
    }
  }
  for (const auto& [name, task] : recipe.tasks) check.follow_task(task);
  check.throw_if_any();
  if (recipe.validates()) {
    for (const auto& [name, spec] : recipe.metrics) table_of_metric(recipe, spec);
  }
  settle_modes(recipe);
  return sound;
}

void check_validation_flow(const Recipe& recipe, const std::vector<std::string>& data_keys,
                           int64_t step) {
  FlowCheck check(recipe, data_keys);
  check.follow_step({step, false}, /*with_samples=*/false);
  check.throw_if_any();
}

void fit_schedules(const Recipe& recipe, std::optional<int64_t> epoch_items) {
  Problems problems;
  for (size_t i = 0; i < recipe.phases.size(); ++i) {
    const PhaseSpec& phase = recipe.phases[i];
    if (!phase.schedule) continue;
    const Node* phases = recipe.tree.find("phases");
    const Node& table = phases->as<Node::Array>() ? phases->as<Node::Array>()->at(i) : *phases;
    Place{problems, "phases." + phase.name + ".schedule"}.guard(*table.find("schedule"), [&] {
      phase.schedule->fit({recipe.run.steps, recipe.run.batch, epoch_items});
    });
  }
  problems.throw_if_any();
}

std::vector<StepInfo> check_recipe_on_data(const Recipe& recipe, const Dataset& data) {
  fit_schedules(recipe, recipe.data.empty() ? std::nullopt : std::optional(data.training_items()));
  const bool enabled = recipe.validation.every > 0;
  const bool held_out = data.validation_micro_batches(recipe.run.micro_batch) > 0;
  Problems problems;
  const auto need_validation = [&](const std::string& where, const std::string& metric) {
    if (!enabled || !held_out) {
      problems.add(where +
                   ": needs a validation; give a data table 'validation', and keep "
                   "validation.every above 0");
    } else if (!metric.starts_with("validation/")) {
      problems.add(
          fmt::format(R"({}.metric: must start with "validation/", but is "{}")", where, metric));
    }
  };
  if (const auto& best = recipe.checkpoint.best) {
    need_validation(
        recipe.tree.find("checkpoint")->find("best")->origin.place + ": checkpoint.best",
        best->metric);
  }
  for (const PhaseSpec& phase : recipe.phases) {
    if (phase.schedule && phase.schedule->metric())
      need_validation(phase.where + ".schedule", *phase.schedule->metric());
  }
  problems.throw_if_any();
  return check_data_flow(recipe, data.keys(), enabled && (held_out || !recipe.samples.empty()));
}

std::set<std::string> keys_read_after(const Recipe& recipe, size_t phase, StepInfo when) {
  std::set<std::string> keys;
  for (size_t later = phase + 1; later < recipe.phases.size(); ++later) {
    if (!recipe.phases[later].condition.holds_at(when)) continue;
    for (const auto& [entry, operation] : recipe.phases[later].operations()) {
      if (!entry->condition.holds_at(when)) continue;
      for (const std::string& key : operation->inputs(when.step)) keys.insert(key);
    }
  }
  return keys;
}

std::vector<std::string> task_input_keys(const TaskSpec& task) {
  std::vector<std::string> keys;
  for (const auto& [key, input] : task.inputs) {
    keys.push_back(key);
    if (input.kind == "audio") keys.push_back(key + "_length");
  }
  return keys;
}

}  // namespace lockstep
