#include "pipeline/losses/operands.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "core/tensor/map_tensors.h"

namespace lockstep {
namespace {

Paddings paddings_of_results(const Values& all, const Paddings& paddings,
                             const std::vector<int64_t>& chosen) {
  if (paddings.empty()) return {};
  std::vector<int64_t> starts = {0};
  for (const Value& result : all) starts.push_back(starts.back() + std::ssize(result.tensors()));
  Paddings kept;
  for (const int64_t index : chosen)
    kept.insert(kept.end(), paddings.begin() + starts[index], paddings.begin() + starts[index + 1]);
  return kept;
}

}  // namespace

Operand::Operand(std::string name, const Value& value)
    : name(std::move(name)), tensors(value.tensors()) {
  if (tensors.empty()) {
    fail_input("{} must be a tensor or a list of tensors, but is {}", this->name, value.describe());
  }
  for (at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0 || tensor.is_complex()) {
      fail_input("{} must hold at least one real number, but is {}", this->name, value.describe());
    }
    if (tensor.scalar_type() != at::kDouble) tensor = tensor.to(at::kFloat);
  }
}

Operand::Operand(const State& state, const std::string& key)
    : Operand(fmt::format("'{}'", key), state.at(key)) {}

Operand Operand::padded(const State& state, const std::string& key) {
  Operand operand(state, key);
  operand.paddings = state.paddings(key);
  return operand;
}

bool Operand::is_padded() const {
  return !std::ranges::all_of(paddings, &Padding::empty);
}

void Operand::require_dims(int64_t least, std::string_view layout) const {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() < least) {
      fail_input("{} must have the shape {}, but has {}", name, layout,
                 format_shape(tensor.sizes()));
    }
  }
}

void Operand::require_same_count(const Operand& other) const {
  if (tensors.size() != other.tensors.size()) {
    fail_input("{} and {} must hold as many tensors as each other, but hold {} and {}", name,
               other.name, tensors.size(), other.tensors.size());
  }
}

void Operand::require_same_shapes(const Operand& other) const {
  require_same_count(other);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].sizes() == other[i].sizes()) continue;
    fail_input("{} and {} must have the same shape, but have {} and {}{}; crop or resize one", name,
               other.name, format_shape(tensors[i].sizes()), format_shape(other[i].sizes()),
               tensors.size() > 1 ? fmt::format(" at element {}", i) : "");
  }
}

void Criterion::declare(Options& options) {
  options
      .add("criterion", name,
           "The penalty on a difference d: abs(d), d^2, or Charbonnier's sqrt(d^2 + epsilon^2).")
      .one_of({"l1", "l2", "charbonnier"});
  options
      .add("charbonnier_epsilon", epsilon, "The difference below which `charbonnier` is quadratic.")
      .above(0);
}

Term Criterion::operator()(const at::Tensor& difference, const Padding& padding) const {
  // A padding that is not finite would otherwise spoil the gradient.
  const at::Tensor d = padding.fill(difference);
  if (name == "l1") return padding.mean(d.abs());
  if (name == "l2") return padding.mean(d.square());
  return padding.mean(d.square().add(epsilon * epsilon).sqrt());
}

Option& LossNetwork::declare(Options& options, std::string doc) {
  Option& option = options.add("network", name, std::move(doc));
  options.add("method", method, "The method of `network` to call.");
  options.add("conditions", conditions, "Keys passed to `network` after its first argument.");
  options
      .add("results", results,
           "Which of the results of `network` to use, counted from 0; by default, all.")
      .at_least(0);
  return option;
}

void LossNetwork::validate() const {
  if (name) return;
  for (const auto& [key, given] : {std::pair{"method", method != "forward"},
                                   {"conditions", !conditions.empty()},
                                   {"results", !results.empty()}}) {
    if (given) fail_option(key, "describes a network's call; add 'network', or remove '{}'", key);
  }
}

std::vector<NetworkCall> LossNetwork::calls() const {
  if (!name) return {};
  return {{.network = *name, .method = method}};
}

Operand LossNetwork::operator()(const std::string& key, const Value& input, const State& state,
                                const Context& context) const {
  const Paddings given = state.paddings(key);
  if (!name) {
    Operand plain(fmt::format("'{}'", key), input);
    plain.paddings = given;
    return plain;
  }
  size_t next = 0;
  Values arguments = map_tensors(
      {input}, [&](const at::Tensor& x) { return given.empty() ? x : given[next++].fill(x); });
  for (const std::string& condition : conditions) arguments.push_back(state.at(condition));
  const Values all = context.call(calls().front(), std::move(arguments), {});

  Values chosen;
  for (const int64_t index : results) {
    if (index >= std::ssize(all)) {
      fail_input("'results' counts from 0 and asks for {}, but '{}' returns only {}", index, *name,
                 Value(all).describe());
    }
    chosen.push_back(all[index]);
  }
  Operand operand(fmt::format("{}({})", *name, key), results.empty() ? all : chosen);
  if (!state.has_padding()) return operand;
  const Paddings traced = context.trace_padding(calls().front(), state, inputs({key}), all);
  operand.paddings = results.empty() ? traced : paddings_of_results(all, traced, results);
  return operand;
}

Operand LossNetwork::constant(const std::string& key, const State& state,
                              const Context& context) const {
  const c10::NoGradGuard no_grad;
  return (*this)(key, state.at(key).detached(), state, context);
}

void Comparison::declare(Options& options) {
  options.add("fake", fake_, "The key that a network made.").required();
  options.add("real", real_, "The key that it should resemble.").required();
}

std::pair<Operand, Operand> Comparison::operands(const State& state) const {
  std::pair both{Operand(state, fake_), Operand::padded(state, real_)};
  both.first.require_same_shapes(both.second);
  return both;
}

std::vector<std::string> Comparison::counted_inputs(int64_t step) const {
  std::vector<std::string> keys = inputs(step);
  keys.erase(std::ranges::find(keys, fake_));
  return keys;
}

std::vector<Count> Comparison::counts(const State& state, const Context& context) const {
  State alike = state;
  if (std::ranges::count(counted_inputs(context.step), fake_) == 0) alike.alias(fake_, real_);
  return Loss::counts(alike, context);
}

void FeatureComparison::declare(Options& options) {
  Comparison::declare(options);
  network_.declare(
      options,
      "The network that turns `fake` and `real` into feature maps. Without it, the two "
      "keys hold the maps.");
}

}  // namespace lockstep
