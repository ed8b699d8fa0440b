#include "tools/replay.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/log.h"
#include "core/tensor/safetensors.h"
#include "core/text.h"
#include "engine/engine.h"
#include "engine/machine.h"
#include "engine/turns.h"
#include "loader/loader.h"
#include "recipe/classes.h"
#include "recipe/flow.h"
#include "recipe/python_session.h"
#include "recipe/resume.h"
#include "run/folder.h"

namespace lockstep {
namespace {

int64_t count_non_finite(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.isfinite().logical_not().sum().item<int64_t>() : 0;
}

// Keeps the first thing on this rank that is not finite.
class FaultFinder final : public StepObserver {
 public:
  struct Fault {
    int64_t phase = 0;
    bool is_in_key = false;
    size_t index = 0;
    std::string what;
    NamedTensors state;
    std::map<std::string, std::string> texts;  // Each key of text, as a JSON list.
  };

  explicit FaultFinder(const Recipe& recipe) : recipe_(recipe) {}
  const std::optional<Fault>& fault() const { return fault_; }

  void start_micro_batch(size_t index, const PhaseSpec& phase, const State& state) override {
    phase_ = &phase;
    index_ = index;
    state_ = &state;
    for (const std::string& key : state.keys())
      look_at(state.at(key), fmt::format("the key '{}', as the phase gets it,", key));
  }

  void after_injector(const InjectorSpec& spec, const State& state) override {
    for (const std::string& key : spec.injector->outputs()) {
      look_at(state.at(key), fmt::format("the key '{}', made by {},", key, spec.where));
    }
  }

  void after_metric(const std::string& name, const at::Tensor& value) override {
    const bool was_found = fault_.has_value();
    look_at(value, name);
    if (!was_found && fault_) fault_->is_in_key = false;
  }

  // Hooks see the gradients of the step's own backward pass. Some graphs allow no second one.
  void before_backward(const NamedTensors& leaves) override {
    forward_state_ = *state_;
    state_ = &forward_state_;
    for (const auto& [name, tensor] : leaves) {
      if (!tensor.requires_grad() || !hooked_.insert(name).second) continue;
      tensor.register_hook([this, what = "the gradient of " + name](const at::Tensor& gradient) {
        if (gradient.defined())
          look_at(gradient.is_sparse() ? gradient.to_dense() : gradient, what);
      });
    }
  }

 private:
  void look_at(const Value& value, const std::string& what) {
    if (fault_) return;
    const State& state = *state_;
    int64_t bad = 0;
    for (const at::Tensor& tensor : value.tensors()) bad += count_non_finite(tensor);
    if (bad == 0) return;
    fault_ = {phase_ - recipe_.phases.data(), /*is_in_key=*/state_ != &forward_state_, index_,
              fmt::format("In phase {}, {} is the first that is not finite: {} value(s) of {}",
                          phase_->name, what, bad, value.describe())};
    for (const std::string& key : state.keys()) {
      if (const Values items = state.at(key).items();
          !items.empty() && std::ranges::all_of(items, &Value::is_string)) {
        nlohmann::json texts;
        for (const Value& item : items) texts.push_back(item.string());
        fault_->texts["text." + key] =
            texts.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
      }
      const std::vector<at::Tensor> tensors = state.at(key).tensors();
      for (size_t i = 0; i < tensors.size(); ++i) {
        fault_->state.push_back({state.at(key).is_tensor() ? key : fmt::format("{}.{}", key, i),
                                 tensors[i].detach().cpu().clone()});
      }
    }
  }

  const Recipe& recipe_;
  const PhaseSpec* phase_ = nullptr;
  size_t index_ = 0;
  const State* state_ = nullptr;
  State forward_state_;
  std::set<std::string> hooked_;
  std::optional<Fault> fault_;
};

// Returns the rank whose fault one process would have met first, if any has one.
std::optional<int> first_faulty_rank(const Recipe& recipe, const FaultFinder& finder,
                                     Communicator& comm) {
  int64_t place = INT64_MAX;
  if (const auto& fault = finder.fault()) {
    // A loss over the whole batch is spoilt on every rank by one rank's key.
    const bool is_shared =
        std::ranges::any_of(recipe.phases[fault->phase].losses, &LossSpec::spans_batch);
    place = (2 * fault->phase) + (is_shared && !fault->is_in_key ? 1 : 0);
  }
  const auto phases = comm.all_gather(place);
  const auto first = std::ranges::min_element(phases);
  if (*first == INT64_MAX) return std::nullopt;
  return static_cast<int>(first - phases.begin());
}

}  // namespace

ExitCode replay(const ReplayRequest& request, Communicator& comm) {
  if (request.step < 1)
    fail_input("--step counts from 1, as the log does, but is {}", request.step);
  std::optional<Checkpoint> checkpoint;
  if (is_run_folder(request.run)) {
    checkpoint = newest_checkpoint(request.run, Verify::kAllFiles, request.step - 1);
  } else {
    checkpoint = find_checkpoint(request.run);
    if (checkpoint->progress.step >= request.step) {
      fail_input("{} is from after step {}; name an earlier one", checkpoint->folder.string(),
                 request.step);
    }
  }
  const Recipe recipe = load_recipe(
      is_run_folder(request.run) ? request.run / "recipe.toml" : checkpoint->recipe_file(),
      request.overrides);
  const RunOptions& run = recipe.run;
  if (request.step > run.steps)
    fail_input("--step is {}, but the run has {} steps", request.step, run.steps);
  if (request.step <= run.first_step)
    fail_input("--step is {}, but the run began after step {}", request.step, run.first_step);
  run.check_ranks(comm.size());
  const Machine machine = set_up_machine(run, comm);
  Dataset data(checkpoint ? tables_as_trained(recipe, *checkpoint) : tables_for_new_run(recipe));
  const ModelFiles models(recipe, request.run, checkpoint, /*accept_changes=*/false);
  for (const std::string& note : models.notes()) log::warning("{}", note);
  if (checkpoint) {
    for (const std::string& change : check_changes(*checkpoint, recipe, models, data.identities(),
                                                   Continuation::kAcceptChanges)) {
      log::warning("since that checkpoint, {}", change);
    }
  }
  const PythonSession python(recipe, checkpoint, /*take_new_code=*/false);
  in_turns(recipe, &comm, [&] { python.load(); });
  for (const std::string& change : python.changes()) log::warning("{}", change);
  data.start_transforms(machine.loader_threads, run.transform_timeout());
  Engine engine(recipe, data, comm, check_recipe_on_data(recipe, data), checkpoint,
                /*accept_changes=*/true);
  DataLoader loader(data, engine.loader_plan(machine.loader_threads));
  log::info("Replaying steps {} to {}", engine.progress().step + 1, request.step);
  while (engine.progress().step + 1 < request.step) {
    for (const Skip& skip : engine.step(loader.next()).skips)
      log::info("step {} is skipped too: {}", engine.progress().step, skip.cause);
  }

  FaultFinder finder(recipe);
  const std::vector<MicroBatch> batches = loader.next();
  const StepResult result = engine.step(batches, &finder);
  const std::optional<int> faulty = first_faulty_rank(recipe, finder, comm);
  if (!faulty) {
    log::info("Step {}: every key, loss and micro-batch's gradient is finite{}", request.step,
              result.skips.empty() ? "" : ", but their sum is not: " + result.skips[0].cause);
    return ExitCode::kFinished;
  }
  std::string report;
  if (comm.rank() == *faulty) {
    const FaultFinder::Fault& fault = *finder.fault();
    const std::string items = fmt::format("{}", fmt::join(batches[fault.index].items, ", "));
    std::map<std::string, std::string> metadata = fault.texts;
    metadata.insert({{"format", "pt"}, {"items", printable(items)}});
    write_safetensors(request.out, fault.state, metadata);
    report = fmt::format("Step {}, micro-batch {}. {}.\nIts items: {}\nIts state so far is in {}",
                         request.step,
                         engine.own_micro_batches().begin + static_cast<int64_t>(fault.index),
                         fault.what, items, request.out.string());
  }
  log::info("{}", comm.all_gather(report)[*faulty]);
  return ExitCode::kFinished;
}

}  // namespace lockstep
