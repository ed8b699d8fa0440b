#include "tools/check.h"

#include <ATen/Parallel.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "comm/reducer.h"
#include "core/text.h"
#include "engine/labels.h"
#include "engine/machine.h"
#include "engine/statistics.h"
#include "infer/samples.h"
#include "loader/transforms.h"
#include "recipe/classes.h"
#include "recipe/flow.h"
#include "recipe/model_files.h"
#include "recipe/preparation.h"
#include "recipe/python_session.h"
#include "recipe/run_length.h"
#include "run/folder.h"
#include "tools/dry_run.h"
#include "tools/preview.h"

namespace lockstep {
namespace {

// Two samples show every mistake in a shape that more would, and memory scales from there.
constexpr int64_t kCheckSamples = 2;

double bytes_of(const NamedTensors& tensors) {
  double bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += static_cast<double>(tensor.nbytes());
  return bytes;
}

int64_t elements_of(const NamedTensors& tensors) {
  int64_t count = 0;
  for (const auto& [name, tensor] : tensors) count += tensor.numel();
  return count;
}

std::string describe_condition(const StepCondition& condition) {
  std::vector<std::string> parts;
  if (condition.after > 0)
    parts.push_back(fmt::format("from step {}", format_count(condition.after)));
  if (condition.before)
    parts.push_back(fmt::format("before step {}", format_count(*condition.before)));
  if (condition.every > 1) parts.push_back(fmt::format("every {} steps", condition.every));
  if (condition.in_training() != condition.in_eval())
    parts.emplace_back(condition.in_eval() ? "not in training" : "in training only");
  return parts.empty() ? "" : fmt::format("  ({})", fmt::join(parts, ", "));
}

std::string describe_calls(const Operation& operation) {
  std::string text;
  for (const NetworkCall& call : operation.calls())
    text += fmt::format("{}.{} -> ", call.network, call.method);
  return text;
}

class RecipeCheck {
 public:
  explicit RecipeCheck(const CheckRequest& request)
      : request_(request),
        recipe_(load_recipe(
            is_run_folder(request.recipe) ? request.recipe / "recipe.toml" : request.recipe,
            request.overrides)) {}

  std::string run() {
    if (request_.ranks < 1) fail_input("--ranks must be at least 1, but is {}", request_.ranks);
    if (!recipe_.phases.empty()) recipe_.run.check_ranks(request_.ranks);
    if (!request_.preview.empty()) check_preview_request();
    if (recipe_.run.half_type()) {  // Most CPUs are far slower in half precision.
      skipped_.push_back(fmt::format("{}: shapes and activations are those of fp32",
                                     std::exchange(recipe_.run.precision, "fp32")));
    }
    // A login node is shared.
    set_up_process(recipe_.run, std::min(at::get_num_threads(), 4), /*on_cpu=*/true);
    check_data();
    check_code();
    const bool has_models = check_models();
    if (has_models) {
      check_networks();
      check_shapes();
    }
    describe_flow();
    if (has_models) {
      describe_costs();
    } else {
      line("Exact mode and ordinary mode: memory and traffic are unknown without the models");
    }
    if (!previewed_.empty()) line("{}", previewed_);
    if (!skipped_.empty()) line("Skipped\n  {}", fmt::join(skipped_, "\n  "));
    line("No problem found{}.", skipped_.empty() ? "" : " in the rest");
    return report_;
  }

 private:
  template <class... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    report_ += fmt::format(text, std::forward<Args>(args)...) + '\n';
  }

  void check_preview_request() const {
    if (request_.no_files) fail_input("--preview needs the stores, so leave out --no-files");
    if (recipe_.data.empty()) fail_input("--preview needs a [data] table, but the recipe has none");
    check_preview_path(request_.preview);
  }

  void check_data() {
    // The data flow needs no store, and is checked first so that a missing one hides no mistake.
    const bool validates =
        recipe_.validates() || (recipe_.validation.every > 0 && !recipe_.samples.empty());
    step_kinds_ = check_data_flow(recipe_, possible_keys(recipe_.data), validates);
    if (request_.no_files) {
      settle_run_length(recipe_, nullptr);
      if (recipe_.run.epochs) skipped_.emplace_back("how many steps run.epochs makes");
      // The shortest epochs make the longest run, so no sound schedule is refused.
      fit_schedules(recipe_, recipe_.data.empty() ? std::nullopt : std::optional<int64_t>(1));
      for (const auto& [key, table] : recipe_.data)
        skipped_.push_back(
            fmt::format("the store of data.{}: {}", key, table.stores.front().string()));
      return;
    }
    const auto own = peek_at_checkpoint(request_.recipe);
    inherit_preparation(recipe_, own);
    data_.emplace(own ? tables_as_trained(recipe_, *own) : tables_for_new_run(recipe_));
    settle_run_length(recipe_, &*data_);
    if (recipe_.run.epochs) line("run.epochs is {}", recipe_.run.length_text());
    step_kinds_ = check_recipe_on_data(recipe_, *data_);
    if (!recipe_.data.empty()) line("{}", data_->describe());
  }

  void check_code() {
    python_.emplace(recipe_, peek_at_checkpoint(request_.recipe), /*take_new_code=*/false);
    python_->load();
    for (const std::string& change : python_->changes()) line("{}", change);
    const double timeout = recipe_.run.transform_timeout();
    if (data_) data_->start_transforms(1, timeout);
    if (!data_ && has_python_transforms(recipe_.data))
      transforms_.emplace(recipe_.data, 1, timeout);
  }

  // Whether every network can be built. A model file is used where it exists, even under
  // --no-files, since it is the network.
  bool check_models() {
    for (const std::string& note : replace_lost_models(recipe_)) line("{}", note);
    if (!request_.no_files) return true;
    const size_t before = skipped_.size();
    for (const auto& [name, spec] : recipe_.networks) {
      const ModelFile* file = model_file_of(*spec.architecture);
      if (file == nullptr || fs::exists(file->path)) continue;
      skipped_.push_back(fmt::format("the model of networks.{}, and so all sizes and shapes: {}",
                                     name, file->path.string()));
    }
    return skipped_.size() == before;
  }

  void check_networks() {
    networks_ = build_networks(recipe_, at::kCPU, false);
    line("Networks");
    for (auto& [name, network] : networks_) {
      const auto& weights = recipe_.networks.at(name).weights;
      if (!request_.no_files) {
        network.load_first_weights();
      } else if (weights && !weights->random) {
        skipped_.push_back(
            fmt::format("the weights of networks.{}: {}", name, weights->from.string()));
      }
      line("  {}: {} parameters, {} trained", name,
           format_count(elements_of(network.network().parameters())),
           format_count(recipe_.trains(name) ? elements_of(network.trainable()) : 0));
    }
    for (const PhaseSpec& phase : recipe_.phases) {
      if (!phase.optimizer) continue;
      const bool native = phase.optimizer->is_native();
      learn_only(networks_, phase.trains);
      NamedTensors placeholders;  // A native optimiser's patterns need only the names.
      for (const std::string& name : phase.trains) {
        for (const auto& [key, tensor] : networks_.at(name).trainable())
          placeholders.push_back({name + '.' + key, native ? tensor.new_empty({0}) : tensor});
      }
      if (placeholders.empty())
        fail_input("{}: every parameter that it trains is frozen", phase.where);
      build_optimizer(phase, placeholders);
    }
    for (const InjectorSpec* spec : recipe_.all_injectors()) {
      with_error_place(spec->where, [&] {
        for (const NetworkCall& call : spec->injector->calls()) {
          networks_.at(call.network).arrange(call.method, {}, {});
          networks_.at(call.network).network().argument_names(call.method);
        }
      });
    }
  }

  MicroBatch samples(int64_t count) const {
    count = std::min(count, kCheckSamples);
    if (data_) return data_->training(recipe_.run.seed, 0, count);
    MicroBatch batch = example_micro_batch(recipe_.data, count);
    if (transforms_) transforms_->apply(batch, SampleUse::kTraining, Key(), 0);
    return batch;
  }

  void check_shapes() {
    try {
      batch_ = samples(recipe_.run.micro_batch);
    } catch (const InputError& error) {
      if (data_) throw;
      skipped_.push_back(fmt::format("the shapes: {}", error.what()));
      return;
    }
    const Runner runner(networks_, at::kCPU, recipe_.run.scalar_type());
    Statistics statistics;
    complete_statistics(
        recipe_, runner, step_kinds_,
        {{0}, [&](int64_t) { return *batch_; }, [](const auto& parts) { return parts[0]; }},
        statistics);
    // The preview comes first, since it helps most where the network then refuses its input.
    if (!request_.preview.empty())
      previewed_ = write_preview(make_preview(recipe_, *data_, runner), request_.preview);
    dry_ = dry_run(recipe_, networks_, runner, step_kinds_, *batch_);
    if (data_) check_labels(recipe_, networks_, runner, step_kinds_, *data_, batch_->samples);
    check_last_validation_micro_batch(runner);
    if (recipe_.validation.every > 0)
      render_samples(recipe_, runner, recipe_.run.steps,
                     [&](int64_t count) { return samples(count); });
  }

  // The last micro-batch may hold a single sample, which a layer such as batch norm can refuse.
  void check_last_validation_micro_batch(const Runner& runner) {
    const int64_t count = data_ ? data_->validation_micro_batches(recipe_.run.micro_batch) : 0;
    if (count == 0) return;
    const MicroBatch last = data_->validation(count - 1, recipe_.run.micro_batch);
    if (last.samples >= batch_->samples) return;
    std::vector<StepInfo> validations = step_kinds_;
    std::erase_if(validations, [](StepInfo when) { return when.training; });
    try {
      dry_run(recipe_, networks_, runner, validations, last);
    } catch (const InputError& error) {
      fail_input("{}; the last validation micro-batch has {} sample(s)", error.what(),
                 last.samples);
    }
  }

  void describe_flow() {
    if (batch_ && !batch_->tensors.empty()) {
      line("Data, shown for {} sample(s)", batch_->samples);
      for (const auto& [key, tensor] : batch_->tensors)
        line("  {} {}", key, Value(tensor).describe());
      for (const auto& [key, texts] : batch_->texts) line("  {} text [{}]", key, texts.size());
    }
    for (const PhaseSpec& phase : recipe_.phases) {
      line("Phase {}{}{}{}", phase.name, phase.trains.empty() ? "" : " trains ",
           fmt::join(phase.trains, ", "), describe_condition(phase.condition));
      for (const InjectorSpec& spec : phase.injectors) {
        line("  {} -> {}{}{}", fmt::join(spec.injector->inputs(spec.condition.after), ", "),
             describe_calls(*spec.injector),
             fmt::join(
                 dry_.outputs.contains(&spec) ? dry_.outputs.at(&spec) : spec.injector->outputs(),
                 ", "),
             describe_condition(spec.condition));
      }
      for (const LossSpec& spec : phase.losses) {
        const auto [low, high] = spec.weight.range();
        line("  {} -> {}loss {}, weight {}{}",
             fmt::join(spec.loss->inputs(spec.condition.after), ", "), describe_calls(*spec.loss),
             spec.name, low == high ? fmt::format("{}", low) : fmt::format("{} to {}", low, high),
             describe_condition(spec.condition));
      }
    }
    for (const auto& [name, task] : recipe_.tasks) {
      std::vector<std::string> outputs;
      for (const auto& [key, output] : task.outputs) outputs.push_back(key);
      line("Task {}: {} -> {}", name, fmt::join(task_input_keys(task), ", "),
           fmt::join(outputs, ", "));
    }
  }

  void describe_costs() {
    if (recipe_.phases.empty()) return;
    const RunOptions& run = recipe_.run;
    double weights = 0;
    for (const auto& [name, network] : networks_) {
      double bytes =
          bytes_of(network.network().parameters()) + bytes_of(network.network().buffers());
      for (const DerivedWeight* weight : network.network().derived_weights())
        bytes += static_cast<double>(weight->value.nbytes());
      weights += bytes * (recipe_.networks.at(name).ema.enabled ? 2 : 1);
    }
    double optimizers = 0;
    std::array<double, 2> sent = {};  // Index 0 is for ordinary mode, and 1 for exact mode.
    std::array<double, 2> buffers = {};
    for (const PhaseSpec& phase : recipe_.phases) {
      if (phase.trains.empty()) continue;
      double bytes = 0;
      double largest = 0;
      for (const std::string& name : phase.trains) {
        bytes += bytes_of(networks_.at(name).trainable());
        for (const auto& [key, tensor] : networks_.at(name).trainable())
          largest = std::max(largest, static_cast<double>(tensor.nbytes()));
      }
      const double shard = run.shard_optimizer
                               ? std::max(bytes / static_cast<double>(request_.ranks), largest)
                               : bytes;
      optimizers += shard * static_cast<double>(phase.optimizer->state_copies());
      for (size_t exact = 0; exact < 2; ++exact) {
        const ReductionCost cost = reduction_cost(static_cast<int64_t>(bytes), run.micro_batches(),
                                                  static_cast<int>(request_.ranks), exact == 1,
                                                  run.compress_gradients && exact == 0);
        sent[exact] += static_cast<double>(cost.bytes_sent);
        buffers[exact] += static_cast<double>(cost.buffer_bytes);
      }
    }
    const double gradients = buffers[run.exact ? 1 : 0];
    const double activations = batch_
                                   ? static_cast<double>(dry_.activation_bytes * run.micro_batch) /
                                         static_cast<double>(batch_->samples)
                                   : 0;
    line("A step is {} micro-batch(es) of {} on {} rank(s){}", run.micro_batches(), run.micro_batch,
         request_.ranks,
         run.micro_batches() % request_.ranks == 0
             ? ""
             : "; they divide unevenly, so some ranks will wait");
    line("Memory of a rank: about {} (weights {}, gradients {}, optimiser {}, activations {})",
         format_bytes(weights + gradients + optimizers + activations), format_bytes(weights),
         format_bytes(gradients), format_bytes(optimizers),
         batch_ ? format_bytes(activations) : "unknown");
    for (size_t exact = 0; exact < 2; ++exact) {
      line("{} mode{}: traffic of up to {} a rank and step; gradient memory {}",
           exact == 1 ? "Exact" : "Ordinary", run.exact == (exact == 1) ? " (chosen)" : "",
           format_bytes(sent[exact]), format_bytes(buffers[exact]));
    }
  }

  const CheckRequest& request_;
  Recipe recipe_;
  std::optional<PythonSession> python_;
  std::optional<Transforms> transforms_;  // They serve where there are no stores.
  std::optional<Dataset> data_;
  std::vector<StepInfo> step_kinds_;
  Networks networks_;
  std::optional<MicroBatch> batch_;
  DryRun dry_;
  std::vector<std::string> skipped_;
  std::string previewed_;
  std::string report_;
};

}  // namespace

std::string check_recipe(const CheckRequest& request) {
  return RecipeCheck(request).run();
}

}  // namespace lockstep
