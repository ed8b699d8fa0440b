#include "recipe/recipe.h"

#include <algorithm>
#include <set>

#include "config/code.h"
#include "core/text.h"
#include "recipe/source.h"

namespace lockstep {
namespace {

constexpr auto kFree = OnResume::kFree;
constexpr auto kRefuse = OnResume::kRefuse;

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

}  // namespace

void RunOptions::declare(Options& o) {
  o.add("seed", seed, "Every random draw follows from this.").on_resume(kRefuse);
  o.add("steps", steps, "The run ends after this many.").required().at_least(1).on_resume(kFree);
  o.add("first_step", first_step,
        "The steps that were done elsewhere. Schedules and the order of samples go on from there.")
      .at_least(0)
      .on_resume(kRefuse);
  o.add("batch", batch, "Samples in one step, over all ranks.")
      .required()
      .at_least(1)
      .on_resume(kRefuse);
  o.add("micro_batch", micro_batch, "Samples in one forward pass; it must divide `batch`.")
      .required()
      .at_least(1);
  o.add("exact", exact, "Gives the same bits on any number of ranks.");
  o.add("precision", precision,
        "What networks compute in. Weights, data and losses stay in float32, but for fp64, which "
        "is for checking. On a GPU, fp32 lets convolutions use TF32, as PyTorch does; ieee forbids "
        "that.")
      .one_of({"fp32", "ieee", "tf32", "bf16", "fp16", "fp64"});
  o.add("cudnn_benchmark", cudnn_benchmark,
        "Lets cuDNN time its algorithms for each new shape, which pays where shapes do not vary.")
      .on_resume(kFree);
  o.add("device", device, "\"auto\" takes GPUs where there are any.")
      .one_of({"auto", "cpu", "cuda"})
      .on_resume(kFree);
  o.add("threads", threads,
        "Compute threads of each rank. By default its share of the cores, or 1 in exact mode.")
      .at_least(1)
      .at_most(4096)
      .on_resume(kFree);
  o.add("loader_threads", loader_threads,
        "Threads of each rank that prepare samples. By default 1 on a CPU; with a GPU, its spare "
        "cores, up to 8.")
      .at_least(0)
      .at_most(4096)
      .on_resume(kFree);
  o.add("time_limit", time_limit, "Saves and exits with code 75 before this much time has passed.")
      .on_resume(kFree);
  o.add("timeout", timeout, "A rank that keeps the others waiting for longer ends the job.")
      .on_resume(kFree);
  o.add("bucket_mb", bucket_mb, "The size of one all-reduce, in MiB.")
      .above(0)
      .at_most(2000)
      .on_resume(kFree);
  o.add("compress_gradients", compress_gradients, "Sends gradients as bfloat16: half the bytes.");
  o.add("shard_optimizer", shard_optimizer,
        "Each rank keeps and updates its shard of the optimisers' state.")
      .on_resume(kFree);
  o.add("max_skips", max_skips, "This many steps in a row with a non-finite gradient end the run.")
      .at_least(1)
      .on_resume(kFree);
  o.add("check_replicas_every", check_replicas_every,
        "Steps between comparisons of the ranks' weights; 0 for none.")
      .at_least(0)
      .on_resume(kFree);
}

void RunOptions::validate() const {
  if (batch % micro_batch != 0) {
    fail_option("batch", "is {}, but must be a multiple of run.micro_batch, which is {}", batch,
                micro_batch);
  }
  if (first_step >= steps) {
    fail_option("first_step", "is {}, so with run.steps = {} nothing would be trained", first_step,
                steps);
  }
  if (cudnn_benchmark && exact) {
    fail_option(
        "cudnn_benchmark",
        "chooses algorithms by timing them, so the bits would vary; turn it off, or run.exact");
  }
  if (compress_gradients && exact) {
    fail_option("compress_gradients",
                "rounds each rank's own sum, so the result would depend on the number of ranks; "
                "turn it off, or run.exact");
  }
}

std::optional<at::ScalarType> RunOptions::half_type() const {
  if (precision == "bf16") return at::kBFloat16;
  return precision == "fp16" ? std::optional(at::kHalf) : std::nullopt;
}

void RunOptions::check_ranks(int64_t ranks) const {
  if (ranks <= micro_batches()) return;
  fail_input(
      "{} ranks are more than the {} micro-batches of a step (run.batch {} / run.micro_batch {}); "
      "use at most {} ranks, a larger run.batch or a smaller run.micro_batch",
      ranks, micro_batches(), batch, micro_batch, micro_batches());
}

void CheckpointOptions::Best::declare(Options& o) {
  o.add("metric", metric, "A key of the validation lines in metrics.jsonl.");
  o.add("mode", mode,
        "Whether its least or greatest value is best; by default max for accuracy and psnr.")
      .one_of({"min", "max"});
}

void CheckpointOptions::declare(Options& o) {
  o.add("every", every, "Steps between checkpoints; with 0, only when the run stops.").at_least(0);
  o.add("keep", keep, "How many of the newest are kept.").at_least(1);
  o.add("keep_every", keep_every, "Also saves, and keeps for good, each step that this divides.")
      .at_least(0);
  o.add("best", best, "Also saves and keeps the step with the best validation metric.");
}

void ValidationOptions::declare(Options& o) {
  o.add("every", every,
        "Steps between validations; one also follows the last step. 0 for none at all.")
      .at_least(0);
}

void LogOptions::declare(Options& o) {
  o.add("every", every, "Steps between training lines in metrics.jsonl.").at_least(1);
}

void Recipe::declare(Options& o) {
  o.add("run", run, "The length, the batch and the machinery of training.");
  o.add("data", data, "Each table gives the state its name as a key.").on_resume(kRefuse);
  o.add("networks", networks, "The networks, by name.").on_resume(kRefuse);
  o.add("phases", phases, "What one step does, in order.");
  o.add("infer", tasks, "The tasks of `lockstep infer`, by name.").on_resume(kFree);
  o.add("samples", samples, "What each validation writes to samples/, by name.").on_resume(kFree);
  o.add("checkpoint", checkpoint, "When to save, and what to keep.").on_resume(kFree);
  o.add("validation", validation, "When to validate.").on_resume(kFree);
  o.add("log", log, "When to log.").on_resume(kFree);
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

std::vector<const InjectorSpec*> Recipe::all_injectors() const {
  std::vector<const InjectorSpec*> all;
  const auto add = [&](const std::vector<InjectorSpec>& specs) {
    for (const InjectorSpec& spec : specs) all.push_back(&spec);
  };
  for (const PhaseSpec& phase : phases) add(phase.injectors);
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
  if (tree.find("phases") == nullptr && tree.find("run") == nullptr) {
    // A recipe for inference alone has no use for these.
    tree.set("run", parse_toml("steps = 1\nbatch = 1\nmicro_batch = 1"));
  }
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
