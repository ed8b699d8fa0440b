#include "tools/summary.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "config/options.h"
#include "core/file_system.h"
#include "recipe/run_length.h"
#include "run/folder.h"
#include "run/goodput.h"
#include "run/history.h"
#include "run/lock.h"
#include "tools/summary_text.h"

namespace lockstep {
namespace {

using Summary = nlohmann::ordered_json;

Summary summary_of_checkpoint(const Checkpoint& checkpoint) {
  const Progress& progress = checkpoint.progress;
  Summary summary = {{"kind", "checkpoint"},
                     {"step", progress.step},
                     {"networks", checkpoint.networks()},
                     {"exact", progress.exact}};
  for (const auto& [name, file] : checkpoint.files) summary["files"][name] = file.bytes;
  if (!progress.validation.empty()) summary["validation"] = progress.validation;
  if (const auto& best = progress.best)
    summary["best"] = {{"step", best->step}, {best->metric, best->value}};
  return summary;
}

Summary run_setting(const Node& recipe, const char* key) {
  const Node* value = recipe.find("run") != nullptr ? recipe.find("run")->find(key) : nullptr;
  if (value == nullptr || value->as<int64_t>() == nullptr) return nullptr;
  return *value->as<int64_t>();
}

void add_checkpoints(const fs::path& run, const Node& recipe, bool verify, Summary& summary) {
  const std::vector<int64_t> steps = checkpoint_steps(run);
  summary["checkpoints"] = steps;
  Problems damaged;
  for (const int64_t step : steps) {
    try {
      const Checkpoint checkpoint = find_checkpoint(checkpoint_folder(run, step),
                                                    verify ? Verify::kAllFiles : Verify::kManifest);
      const Summary one = summary_of_checkpoint(checkpoint);
      if (step == steps.back() && has_stopped_early(recipe, checkpoint.progress))
        summary["stopped_early"] = true;
      for (const char* key : {"step", "networks", "exact", "best"}) {
        if (one.contains(key)) summary[key] = one[key];
      }
    } catch (const InputError& error) {
      if (!fs::exists(checkpoint_folder(run, step))) continue;  // A live run has just removed it.
      summary["damaged"].push_back(error.what());
      if (verify) damaged.add(error.what());
    }
  }
  damaged.throw_if_any();
}

// Call this while the summary's `step` is still that of the newest checkpoint.
void add_status(const fs::path& run, Summary& summary) {
  const auto job = live_job(run);
  const Summary event = summary.value("last_event", Summary::object()).value("event", Summary());
  if (job) {
    summary["status"] = "running";
    summary["job"] = *job;
  } else if (summary.contains("stopped_early") ||
             (summary["steps"].is_number() && summary["step"] >= summary["steps"])) {
    summary["status"] = "finished";
  } else if (event == "stop") {
    summary["status"] = "stopped";
  } else {
    summary["status"] = event == "diverged" ? "diverged" : "interrupted";
  }
}

void add_pace(const History& history, const Summary& batch, Summary& summary) {
  const Summary last = summary.value("last_train", Summary::object());
  // One line spans no time, but states its own rate.
  const double rate = history.steps_per_second.value_or(
      number_or_nan(last.value("samples_per_second", Summary())) / number_or_nan(batch));
  if (!(rate > 0)) return;
  summary["steps_per_second"] = rate;
  const double steps_left = number_or_nan(summary["steps"]) - number_or_nan(summary["step"]);
  if (steps_left > 0 && !summary.contains("stopped_early"))
    summary["seconds_left"] = steps_left / rate;
}

}  // namespace

Summary summary_of_run(const fs::path& run, bool verify, History& history,
                       const std::function<void(const MetricLine&)>& watch) {
  const Node recipe = parse_toml(read_file(run / "recipe.toml"), (run / "recipe.toml").string());
  Summary summary = {{"kind", "run"}, {"step", 0}, {"steps", nullptr}};
  if (const auto steps = planned_steps(recipe)) summary["steps"] = *steps;
  add_checkpoints(run, recipe, verify, summary);
  std::optional<int64_t> best_step;
  if (summary.contains("best")) best_step = summary["best"]["step"].get<int64_t>();
  history = read_history(run, best_step, watch);
  for (const MetricLine& line : history.last) summary["last_" + line.kind] = line.fields;
  if (history.best_validation) summary["best_validation"] = history.best_validation->fields;
  add_status(run, summary);
  const int64_t saved_step = summary["step"].get<int64_t>();
  summary.update(goodput_fields(
      read_goodput(run, summary.contains("job") ? std::nullopt : std::optional(saved_step))));
  for (const MetricLine& line : history.last)
    summary["step"] = std::max(summary["step"].get<int64_t>(), line.step);
  add_pace(history, run_setting(recipe, "batch"), summary);
  return summary;
}

bool is_run_or_checkpoint(const fs::path& path) {
  return names_a_run(path) && (!path_exists(path) || path_exists(path / "recipe.toml"));
}

std::string summarize_run(const fs::path& path, bool json, bool verify, const TextStyle& style) {
  const bool is_run = is_run_folder(path);
  History history;
  const Summary summary = is_run ? summary_of_run(path, verify, history)
                                 : summary_of_checkpoint(find_checkpoint(
                                       path, verify ? Verify::kAllFiles : Verify::kManifest));
  // In ASCII, since JSON would otherwise let DEL and the C1 controls through.
  if (json) return summary.dump(2, ' ', true, Summary::error_handler_t::replace) + '\n';
  return (is_run ? run_text(path, summary, history, style) : checkpoint_text(summary, style)) +
         (verify ? "Every checksum matches.\n" : "");
}

}  // namespace lockstep
