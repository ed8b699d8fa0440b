#include "recipe/run_length.h"

#include <cmath>

#include "loader/dataset.h"

namespace lockstep {
namespace {

// Returns a key of the [run] table, or nothing if it is absent or wrong.
template <class T>
std::optional<T> read_run_key(const Node& recipe, const char* key) {
  const Node* run = recipe.find("run");
  if (run == nullptr || run->find(key) == nullptr) return std::nullopt;
  Node node = *run->find(key);
  Problems problems;
  T value{};
  read_option(node, Place{problems, key}, value);
  return problems.count() == 0 ? std::optional(value) : std::nullopt;
}

void check_early_stop(const Recipe& recipe, const Dataset* data) {
  if (!recipe.run.early_stop) return;
  const std::string& place = recipe.tree.find("run")->find("early_stop")->origin.place;
  const bool validates = data != nullptr
                             ? recipe.validation.every > 0 &&
                                   data->validation_micro_batches(recipe.run.micro_batch) > 0
                             : recipe.validates();
  if (!validates) {
    fail_input(
        "{}: run.early_stop: needs a validation; give a data table 'validation', and keep "
        "validation.every above 0",
        place);
  }
  if (const std::string& metric = recipe.run.early_stop->metric;
      !metric.starts_with("validation/")) {
    fail_input(R"({}: run.early_stop.metric: must start with "validation/", but is "{}")", place,
               metric);
  }
}

}  // namespace

void settle_run_length(Recipe& recipe, const Dataset* data) {
  check_early_stop(recipe, data);
  RunOptions& run = recipe.run;
  if (!run.epochs) return;
  Node& table = *recipe.tree.find("run");
  const Origin origin = table.find("epochs")->origin;
  if (recipe.data.empty())
    fail_input("{}: run.epochs: the recipe has no data table; state run.steps", origin.place);
  if (data == nullptr) {
    constexpr int64_t kLongestRun = 1'000'000'000'000;
    if (!run.epoch_items) run.steps = kLongestRun;
    return;
  }
  run.epoch_items = data->training_items();
  run.steps = steps_of_epochs(*run.epochs, *run.epoch_items, run.batch);
  table.set("epoch_items", Node(*run.epoch_items, origin)).on_resume = OnResume::kFree;
  if (run.first_step >= run.steps) {
    fail_input("{}: run.epochs: is {}, so with run.first_step = {} nothing would be trained",
               origin.place, run.length_text(), run.first_step);
  }
}

std::optional<int64_t> planned_steps(const Node& recipe) {
  const auto epochs = read_run_key<double>(recipe, "epochs");
  if (!epochs) return read_run_key<int64_t>(recipe, "steps");
  const auto items = read_run_key<int64_t>(recipe, "epoch_items");
  const int64_t batch = read_run_key<int64_t>(recipe, "batch").value_or(0);
  if (!items || batch < 1) return std::nullopt;
  return steps_of_epochs(*epochs, *items, batch);
}

void count_validation(double value, const EarlyStopOptions& early_stop, const std::string& mode,
                      Progress& progress) {
  auto& state = progress.early_stop;
  if (!state || state->metric != early_stop.metric || state->mode != mode)
    state = Progress::EarlyStop{early_stop.metric, mode};
  const double sign = mode == "min" ? 1 : -1;
  const bool gain = std::isfinite(value) &&
                    (!state->best || sign * (*state->best - value) > early_stop.min_delta);
  if (gain) state->best = value;
  state->stale = gain ? 0 : state->stale + 1;
}

bool has_stopped_early(const Node& recipe, const Progress& progress) {
  const auto& state = progress.early_stop;
  if (!state || state->stale == 0) return false;
  const auto wanted = read_run_key<EarlyStopOptions>(recipe, "early_stop");
  return wanted && wanted->metric == state->metric &&
         wanted->mode.value_or(state->mode) == state->mode && state->stale >= wanted->patience;
}

}  // namespace lockstep
