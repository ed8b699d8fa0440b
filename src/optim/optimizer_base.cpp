#include "optim/optimizer_base.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/text.h"
#include "optim/saved_state.h"

namespace lockstep {
namespace {

void require_all_matches(const OptimizerType& type, const NamedTensors& parameters) {
  require_matches("no_decay", type.no_decay, parameters);
  for (const ParameterGroup& group : type.groups)
    require_matches("groups or rates", group.match, parameters);
}

}  // namespace

void require_matches(const char* option, const std::vector<std::string>& patterns,
                     const NamedTensors& parameters) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(parameters,
                            [&](const auto& p) { return matches_pattern(pattern, p.name); }))
      continue;
    fail_input(
        "the optimiser's {} has '{}', which matches nothing that it updates; those have names such "
        "as '{}'",
        option, pattern, parameters.empty() ? "" : parameters[0].name);
  }
}

Hyperparameter::Hyperparameter(const OptimizerType& type, Hyper hyper, std::string name,
                               double start, at::Device device)
    : name(std::move(name)), start(start), learned(type.learns(hyper)) {
  if (hyper == kEpsilon) form = Form::kLogarithm;
  if (hyper == kSecondDecay || (hyper == kFirstDecay && type.settings.rule == Rule::kAdam))
    form = Form::kSquashed;
  // Beyond these a decay rate rounds to 0 or 1, or epsilon leaves float32's range.
  if (form != Form::kPlain) range = {-15, 15};
  if (const auto bounds = type.bounds.find(type.hyper_names[hyper]); bounds != type.bounds.end()) {
    range = {std::max(range[0], raw_of(bounds->second[0])),
             std::min(range[1], raw_of(bounds->second[1]))};
  }
  if (!learned) return;
  raw = at::scalar_tensor(raw_of(start), at::device(device).dtype(at::kDouble));
  saved_start = at::scalar_tensor(start, at::kDouble);
}

double Hyperparameter::raw_of(double plain) const {
  if (form == Form::kSquashed) return std::atanh((2 * std::clamp(plain, 0.0, 1.0)) - 1);
  return form == Form::kLogarithm ? std::log10(std::max(plain, 0.0)) : plain;
}

OptimizerBase::OptimizerBase(const OptimizerType& type, const NamedTensors& parameters,
                             const OptimizerShard& shard, Build build)
    : settings_(type.settings), flat_(type, parameters, shard.holds), sum_(shard.sum) {
  for (const Hyper hyper : {kRate, kFirstDecay, kSecondDecay, kEpsilon}) {
    hyperparameters_.emplace_back(type, hyper, type.hyper_names[hyper], settings_.hyper[hyper],
                                  flat_.counts().device());
  }
  assign_groups(type, parameters);
  if (!type.tuned_by) return;
  NamedTensors raws;
  for (const Hyperparameter& hyper : hyperparameters_) {
    if (hyper.learned) raws.push_back({hyper.name, hyper.raw});
  }
  require_all_matches(*type.tuned_by, raws);
  hyperoptimizer_ = build(*type.tuned_by, raws, {});
  last_factors_ = at::full_like(flat_.counts(), NAN, at::kDouble);
}

void OptimizerBase::assign_groups(const OptimizerType& type, const NamedTensors& parameters) {
  std::vector<size_t> rate_indices;
  for (const ParameterGroup& group : type.groups) {
    rate_indices.push_back(group.lr ? hyperparameters_.size() : size_t{kRate});
    if (group.lr)
      hyperparameters_.emplace_back(type, kRate, "lr:" + group.name, *group.lr,
                                    flat_.counts().device());
  }
  for (const NamedTensor& named : parameters) {
    ParameterSettings parameter{named.name};
    if (const auto group = type.group_of(parameter.name))
      parameter.rate_index = rate_indices[*group];
    (type.decoupled ? parameter.decay : parameter.l2) = type.decay_of(parameter.name);
    parameters_.push_back(std::move(parameter));
  }
}

void OptimizerBase::scale_rates(const std::vector<double>& factors) {
  for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].rate_factor = factors.at(i);
}

NamedTensors OptimizerBase::state() const {
  NamedTensors all = flat_.named();
  if (!hyperoptimizer_) return all;
  for (int64_t i = 0; i < std::ssize(parameters_); ++i)
    all.push_back({parameters_[i].name + ".last_factor", last_factors_[i]});
  for (const Hyperparameter& hyper : hyperparameters_) {
    if (!hyper.learned) continue;
    all.push_back({"tower/" + hyper.name, hyper.raw});
    all.push_back({"tower/" + hyper.name + ".start", hyper.saved_start});
  }
  for (const auto& [name, tensor] : hyperoptimizer_->state())
    all.push_back({"tower/" + name, tensor});
  return all;
}

void OptimizerBase::load(const SafetensorsFile& file, StateSource source) {
  load_state_by_name(file, source, state());
  restart_changed_hyperparameters();
}

void OptimizerBase::restart_changed_hyperparameters() {
  for (const Hyperparameter& hyper : hyperparameters_) {
    if (!hyper.learned || hyper.saved_start.item<double>() == hyper.start) continue;
    hyper.saved_start.fill_(hyper.start);
    hyper.raw.fill_(hyper.raw_of(hyper.start));
  }
  if (hyperoptimizer_) hyperoptimizer_->restart_changed_hyperparameters();
}

std::map<std::string, double> OptimizerBase::learned() const {
  std::map<std::string, double> values;
  size_t height = 0;
  for (const OptimizerBase* level = this; level->hyperoptimizer_;
       level = level->hyperoptimizer_.get(), ++height) {
    for (const Hyperparameter& hyper : level->hyperparameters_) {
      if (hyper.learned) values[fmt::format("tower/{}/{}", height, hyper.name)] = hyper.value();
    }
  }
  return values;
}

std::unique_ptr<Optimizer> OptimizerType::build(const NamedTensors& parameters,
                                                const OptimizerShard& shard) const {
  require_all_matches(*this, parameters);
  return make(parameters, shard);
}

std::unique_ptr<Optimizer> OptimizerType::make(const NamedTensors& parameters,
                                               const OptimizerShard& shard) const {
  std::unique_ptr<OptimizerBase> optimizer = native_optimizer(*this, parameters, shard);
  optimizer->scale_rates(rate_factors(parameters));
  return optimizer;
}

std::unique_ptr<OptimizerBase> native_optimizer(const OptimizerType& type,
                                                const NamedTensors& parameters,
                                                const OptimizerShard& shard) {
  const bool on_cpu = parameters.empty() || parameters[0].tensor.is_cpu();
  return (on_cpu && !type.use_aten ? cpu_optimizer : device_optimizer)(type, parameters, shard);
}

}  // namespace lockstep
