#include "recipe/phase.h"

#include <algorithm>
#include <set>

namespace lockstep {
namespace {

void locate(RecipeEntry& entry, const Node& node, const Place& place) {
  entry.name = element_name(node, 0);
  entry.where = fmt::format("{}: {}", node.origin.place, place.path);
}

template <class Spec, class Base>
std::shared_ptr<Base> read_operation(Spec& spec, Node& node, const Place& place) {
  auto operation = Base::registry().read(node, place, [&](Options& o) { spec.declare(o); });
  locate(spec, node, place);
  spec.condition.validate();
  return operation;
}

}  // namespace

void StepCondition::declare(Options& options) {
  options.add("after", after, "Runs from this step on, counted from 0.").at_least(0);
  options.add("before", before, "Runs only before this step.").at_least(1);
  options.add("every", every, "Runs in training only at steps that this divides.").at_least(1);
  options.add("train", train, "True runs it only in training; false, never there.");
  options.add("eval", eval, "True runs it only in validation and inference; false, never there.");
}

void StepCondition::validate() const {
  if (before && *before <= after) {
    fail_option("before", "is {} and 'after' is {}, so this would never run", *before, after);
  }
  if (!in_training() && !in_eval()) {
    fail_option("eval", "is false, and so is 'train', so this would never run");
  }
}

bool StepCondition::holds_at(StepInfo when) const {
  if (when.step < after || (before && when.step >= *before)) return false;
  // Otherwise what validation measures would change with the step that it happens to follow.
  return when.training ? in_training() && when.step % every == 0 : in_eval();
}

void InjectorSpec::declare(Options& options) {
  options.add("name", name, "Addresses it in --set. By default its first `out`, or its `type`.");
  options.add("no_grad", no_grad, "Records no gradient.");
  condition.declare(options);
}

void InjectorSpec::read(Node& node, const Place& place) {
  injector = read_operation<InjectorSpec, Injector>(*this, node, place);
}

bool LossSpec::can_train() const {
  return condition.in_training() && (weight.range().low != 0 || weight.range().high != 0);
}

void LossSpec::declare(Options& options) {
  options.add("name", name,
              "Its name in the metrics and in --set. By default its `key` or `type`.");
  options.add("weight", weight, "Its factor in the phase's total. At 0 it is only logged.");
  options
      .add("scope", scope,
           "\"batch\" hands it its keys from all micro-batches, in order. That is the default of "
           "`info_nce` alone.")
      .one_of({"micro_batch", "batch"});
  condition.declare(options);
}

void LossSpec::read(Node& node, const Place& place) {
  loss = read_operation<LossSpec, Loss>(*this, node, place);
  if (!loss || !spans_batch() || loss->calls().empty()) return;
  fail_input(
      "has scope = \"batch\", so it cannot call the network '{}'; call that in an injector, and "
      "give the loss its result",
      loss->calls().front().network);
}

std::vector<std::pair<const RecipeEntry*, const Operation*>> PhaseSpec::operations() const {
  std::vector<std::pair<const RecipeEntry*, const Operation*>> all;
  for (const InjectorSpec& spec : injectors) all.emplace_back(&spec, spec.injector.get());
  for (const LossSpec& spec : losses) all.emplace_back(&spec, spec.loss.get());
  return all;
}

void PhaseSpec::declare(Options& options) {
  options.add("name", name, "Starts its metrics' names, and addresses it in --set.").required();
  options.add("trains", trains, "The networks that its losses update.");
  options.add("optimizer", optimizer, "Updates the networks that it trains.");
  options
      .add("optimizer_state", optimizer_state,
           "Its first state, from `lockstep.save_optimizer` or `export --optimizer`.")
      .on_resume(OnResume::kRefuse);
  options.add("schedule", schedule, "Changes the optimiser's rate over the steps.");
  options.add("clip_norm", clip_norm, "Scales the whole gradient down to this norm.").above(0);
  options.add("injectors", injectors, "Run in order over the state.");
  options.add("losses", losses, "Weighted and summed.");
  condition.declare(options);
}

void PhaseSpec::validate() const {
  check_plain_name(name);
  condition.validate();
  if (name == "validation") fail_option("name", "is taken by the validation metrics");
  const bool learns = condition.in_training() && std::ranges::any_of(losses, &LossSpec::can_train);
  if (!optimizer && (learns || !trains.empty())) {
    fail_input(
        "has losses or networks to train, but no 'optimizer'; add one, such as "
        "optimizer = {{ type = \"adam\", lr = 1e-4 }}");
  }
  if (trains.empty() && (optimizer || schedule || clip_norm || !optimizer_state.empty())) {
    fail_input("has nothing to update; name its networks in 'trains'");
  }
  if (!trains.empty() && losses.empty()) fail_input("trains networks, but has no 'losses'");
  if (std::set(trains.begin(), trains.end()).size() != trains.size()) {
    fail_option("trains", "names a network twice");
  }
  std::set<std::string> names;
  for (const LossSpec& spec : losses) {
    if (names.insert(spec.name).second) continue;
    fail_option("losses", "two are called '{}'; give each its own 'name'", spec.name);
  }
}

void PhaseSpec::read(Node& node, const Place& place) {
  read_table(node, place, *this);
  locate(*this, node, place);
}

std::unique_ptr<Optimizer> build_optimizer(const PhaseSpec& phase, const NamedTensors& parameters,
                                           const OptimizerShard& shard) {
  try {
    return phase.optimizer->build(parameters, shard);
  } catch (const InputError& error) {
    fail_input("{}: {}", phase.where, error.what());
  }
}

void check_plain_name(const std::string& name) {
  const bool plain = !name.empty() && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-';
  });
  if (!plain) fail_input("the name '{}' may hold only letters, digits, '_' and '-'", name);
}

}  // namespace lockstep
