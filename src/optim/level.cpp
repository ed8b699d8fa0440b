#include "optim/level.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/text.h"

namespace lockstep {
namespace {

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

}  // namespace

Knob::Knob(const OptimizerType& type, Hyper hyper, std::string its_name, double its_start,
           at::Device device)
    : name(std::move(its_name)), start(its_start), learned(type.learns(hyper)) {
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

double Knob::raw_of(double plain) const {
  if (form == Form::kSquashed) return std::atanh((2 * std::clamp(plain, 0.0, 1.0)) - 1);
  return form == Form::kLogarithm ? std::log10(std::max(plain, 0.0)) : plain;
}

Level::Level(const OptimizerType& type, const NamedTensors& parameters, const OptimizerShard& share,
             Build build)
    : settings_(type.settings), flat_(type, parameters, share.holds), sum_(share.sum) {
  for (const Hyper hyper : {kRate, kFirstDecay, kSecondDecay, kEpsilon}) {
    knobs_.emplace_back(type, hyper, type.hyper_names[hyper], settings_.hyper[hyper],
                        flat_.counts().device());
  }
  assign_groups(type, parameters);
  if (!type.tuned_by) return;
  NamedTensors raws;
  for (const Knob& knob : knobs_) {
    if (knob.learned) raws.push_back({knob.name, knob.raw});
  }
  tuner_ = build(*type.tuned_by, raws, {});
  last_factors_ = at::full_like(flat_.counts(), NAN, at::kDouble);
}

void Level::assign_groups(const OptimizerType& type, const NamedTensors& parameters) {
  require_matches("no_decay", type.no_decay, parameters);
  std::vector<size_t> rate_knobs;
  for (const ParameterGroup& group : type.groups) {
    require_matches("groups or rates", group.match, parameters);
    rate_knobs.push_back(group.lr ? knobs_.size() : size_t{kRate});
    if (group.lr)
      knobs_.emplace_back(type, kRate, "lr:" + group.name, *group.lr, flat_.counts().device());
  }
  for (const NamedTensor& parameter : parameters) {
    Member member{parameter.name};
    double decay = type.weight_decay;
    const auto group = std::ranges::find_if(
        type.groups, [&](const auto& g) { return matches_any(g.match, member.name); });
    if (group != type.groups.end()) {
      member.rate_knob = rate_knobs[group - type.groups.begin()];
      decay = group->weight_decay.value_or(decay);
    }
    if (!matches_any(type.no_decay, member.name))
      (type.decoupled ? member.decay : member.l2) = decay;
    members_.push_back(std::move(member));
  }
}

NamedTensors Level::state() const {
  NamedTensors all = flat_.named();
  if (!tuner_) return all;
  for (int64_t i = 0; i < std::ssize(members_); ++i)
    all.push_back({members_[i].name + ".last_factor", last_factors_[i]});
  for (const Knob& knob : knobs_) {
    if (!knob.learned) continue;
    all.push_back({"tower/" + knob.name, knob.raw});
    all.push_back({"tower/" + knob.name + ".start", knob.saved_start});
  }
  for (const auto& [name, tensor] : tuner_->state()) all.push_back({"tower/" + name, tensor});
  return all;
}

void Level::finish_loading() {
  for (const Knob& knob : knobs_) {
    if (!knob.learned || knob.saved_start.item<double>() == knob.start) continue;
    knob.saved_start.fill_(knob.start);
    knob.raw.fill_(knob.raw_of(knob.start));
  }
  if (tuner_) tuner_->finish_loading();
}

std::map<std::string, double> Level::learned() const {
  std::map<std::string, double> values;
  size_t height = 0;
  for (const Level* level = this; level->tuner_; level = level->tuner_.get(), ++height) {
    for (const Knob& knob : level->knobs_) {
      if (knob.learned) values[fmt::format("tower/{}/{}", height, knob.name)] = knob.value();
    }
  }
  return values;
}

std::unique_ptr<Optimizer> OptimizerType::build(const NamedTensors& parameters,
                                                const OptimizerShard& share) const {
  const bool on_cpu = parameters.empty() || parameters[0].tensor.is_cpu();
  return (on_cpu && !use_aten ? host_level : device_level)(*this, parameters, share);
}

}  // namespace lockstep
