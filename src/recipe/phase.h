#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "pipeline/loss.h"
#include "pipeline/scalar.h"

namespace lockstep {

/// When something runs: at which step, counted from 0, and whether in training.
struct StepInfo {
  int64_t step = 0;
  bool training = true;
};

/// The steps at which a phase, an injector or a loss runs.
struct StepCondition {
  int64_t after = 0;
  std::optional<int64_t> before;
  int64_t every = 1;
  std::optional<bool> train;
  std::optional<bool> eval;

  void declare(Options& options);
  void validate() const;
  bool in_training() const { return train.value_or(!eval.value_or(false)); }
  bool in_eval() const { return eval.value_or(!train.value_or(false)); }
  bool holds_at(StepInfo when) const;
};

/// What a recipe says of an injector or a loss, beyond its type's own options.
struct RecipeEntry {
  std::string name;
  std::string where;  ///< "file:line: dotted.path", to start a message.
  StepCondition condition;
};

struct InjectorSpec : RecipeEntry {
  std::shared_ptr<Injector> injector;
  bool no_grad = false;

  void declare(Options& options);
  static std::string type_name() { return "injector"; }
  void read(Node& node, const Place& place);
};

struct LossSpec : RecipeEntry {
  std::shared_ptr<Loss> loss;
  Scalar weight{1};
  std::optional<std::string> scope;

  /// Whether it gets its keys from all micro-batches at once.
  bool spans_batch() const { return scope ? *scope == "batch" : loss->spans_batch(); }
  /// Returns false for a loss that is only ever logged.
  bool can_train() const;

  void declare(Options& options);
  static std::string type_name() { return "loss"; }
  void read(Node& node, const Place& place);
};

struct PhaseSpec : RecipeEntry {
  std::vector<std::string> trains;
  std::shared_ptr<OptimizerType> optimizer;  ///< It is null if the phase trains nothing.
  std::shared_ptr<Schedule> schedule;        ///< It is null for a constant rate.
  fs::path optimizer_state;
  std::optional<double> clip_norm;
  std::vector<InjectorSpec> injectors;
  std::vector<LossSpec> losses;

  /// Lists the injectors and then the losses, each with its operation.
  std::vector<std::pair<const RecipeEntry*, const Operation*>> operations() const;

  void declare(Options& options);
  void validate() const;
  static std::string type_name() { return "table"; }
  void read(Node& node, const Place& place);
};

/// Builds the phase's optimiser over `parameters`, named NETWORK.PARAMETER. Errors name the phase.
std::unique_ptr<Optimizer> build_optimizer(const PhaseSpec& phase, const NamedTensors& parameters,
                                           const OptimizerShard& shard = {});

/// Throws unless `name` can stand in a file's name and in a dotted key.
void check_plain_name(const std::string& name);

}  // namespace lockstep
