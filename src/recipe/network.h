#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/architecture.h"
#include "optim/ema.h"

namespace lockstep {

/// Where a network's first weights come from.
struct WeightsSpec {
  bool random = false;
  fs::path from;  ///< Safetensors (a file, an index of shards or their folder), or a run.
  std::string network;
  std::optional<bool> ema;
  std::string prefix;
  std::vector<std::string> skip;

  void declare(Options& options);
  static std::string type_name() { return "path, \"random\" or table"; }
  void read(Node& node, const Place& place);
};

struct EmaSpec : EmaOptions {
  bool enabled = false;
  std::optional<bool> deliver;  ///< What the recipe states, if anything.
  bool delivered = false;       ///< Whether calls outside training take the average.

  void declare(Options& options);  // NOLINT(bugprone-derived-method-shadowing-base-method)
  static std::string type_name() { return "boolean or table"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const { return Node(enabled); }
};

/// Whether `weights.from` names a run or a checkpoint, and not safetensors.
bool weights_name_a_run(const fs::path& from);

/// One [networks.NAME] table.
struct NetworkSpec {
  std::string where;  ///< "file:line: dotted.path", to start a message.
  std::shared_ptr<Architecture> architecture;
  std::optional<WeightsSpec> weights;
  std::vector<std::string> freeze;
  EmaSpec ema;
  bool recompute = false;

  bool loads_weights() const { return weights && !weights->random; }
  void declare(Options& options);
  static std::string type_name() { return "network"; }
  void read(Node& node, const Place& place);
};

/// Gives each network of an untyped recipe whose `weights` name a run the options that it has
/// there, except for those that the recipe states itself.
void inherit_network_options(Node& tree);

}  // namespace lockstep
