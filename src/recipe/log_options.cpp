#include "recipe/log_options.h"

namespace lockstep {
namespace {

template <class Tracker>
void read_tracker(Node& node, const Place& place, Tracker& tracker) {
  if (const bool* enabled = node.as<bool>()) {
    tracker.enabled = *enabled;
    return;
  }
  if (node.as<Node::Table>() == nullptr) fail_input("must be true, false or a table");
  tracker.enabled = true;
  read_table(node, place, tracker);
}

// A message starts with its value's place, and that of a --set is the whole assignment.
void hide_assignments(Node& node) {
  std::string& place = node.origin.place;
  if (place.starts_with("--set ")) place = place.substr(0, place.find('='));
  if (auto* entries = node.as<Node::Table>()) {
    for (auto& [key, value] : *entries) hide_assignments(value);
  }
}

}  // namespace

void MlflowOptions::read(Node& node, const Place& place) {
  hide_assignments(node);
  read_tracker(node, place, *this);
}

void MlflowOptions::declare(Options& o) {
  o.add("uri", uri, "The tracking server, without credentials; by default MLFLOW_TRACKING_URI.");
  o.add("experiment", experiment, "By default MLFLOW_EXPERIMENT_NAME, or else \"lockstep\".");
  o.add("name", name, "The tracked run's name; by default that of the run's folder.");
}

void MlflowOptions::validate() const {
  if (uri.find_first_of("@?") == std::string::npos) return;
  fail_option("uri",
              "has an '@' or a '?', so it may hold credentials, and a recipe is copied into "
              "checkpoints, exports and reports. Put them in MLFLOW_TRACKING_USERNAME and "
              "MLFLOW_TRACKING_PASSWORD, or the whole address in MLFLOW_TRACKING_URI");
}

void WandbOptions::read(Node& node, const Place& place) {
  read_tracker(node, place, *this);
}

void WandbOptions::declare(Options& o) {
  o.add("project", project, "By default WANDB_PROJECT, or else \"lockstep\".");
  o.add("entity", entity, "The team or user; by default the client's own.");
  o.add("name", name, "The tracked run's name; by default that of the run's folder.");
}

void LogOptions::declare(Options& o) {
  o.add("every", every, "Steps between training lines in metrics.jsonl.").at_least(1);
  o.add("mlflow", mlflow, "Sends the recipe and the metrics to MLflow.");
  o.add("wandb", wandb, "Sends the recipe and the metrics to Weights & Biases.");
  o.add("live", live, "Whether the job itself sends; otherwise only `lockstep-py track` does.");
}

std::vector<std::string> LogOptions::live_trackers() const {
  std::vector<std::string> names;
  if (live && mlflow.enabled) names.emplace_back("mlflow");
  if (live && wandb.enabled) names.emplace_back("wandb");
  return names;
}

}  // namespace lockstep
