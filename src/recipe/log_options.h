#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/options.h"

namespace lockstep {

// python/lockstep/tracking reads the trackers' tables from the run's recipe.toml.

/// `log.mlflow` is true, false or a table.
struct MlflowOptions {
  bool enabled = false;
  std::string uri;
  std::string experiment;
  std::string name;

  static std::string type_name() { return "boolean or table"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const { return Node(enabled); }
  void declare(Options& options);
  void validate() const;
};

/// `log.wandb` is true, false or a table.
struct WandbOptions {
  bool enabled = false;
  std::string project;
  std::string entity;
  std::string name;

  static std::string type_name() { return "boolean or table"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const { return Node(enabled); }
  void declare(Options& options);
};

/// The [log] table of a recipe.
struct LogOptions {
  int64_t every = 20;
  MlflowOptions mlflow;
  WandbOptions wandb;
  bool live = true;

  void declare(Options& options);
  /// Names the trackers that the job itself sends to, as their Python clients are named.
  std::vector<std::string> live_trackers() const;
};

}  // namespace lockstep
