// An optimiser is one level of a tower: its hyperparameters are the parameters of the level above.
// See Note [closed-form towers].
#include <ATen/ATen.h>

#include <algorithm>
#include <numbers>

#include "core/text.h"
#include "optim/flat_state.h"

namespace lockstep {
namespace {

at::Tensor host_scalar(double value) {
  return at::scalar_tensor(value, at::kDouble);
}
double& value_in(const at::Tensor& scalar) {
  return *scalar.data_ptr<double>();
}

// One hyperparameter. If it is learned, the level above moves its raw form, in float64: decay
// rates through (tanh + 1) / 2 and epsilon through its logarithm, so that each stays in its range.
struct Knob {
  enum class Form : uint8_t { kPlain, kSquashed, kLogarithm };

  Knob(const OptimizerType& type, Hyper hyper, std::string its_name, double its_start)
      : name(std::move(its_name)), start(its_start), learned(type.learns(hyper)) {
    if (hyper == kEpsilon) form = Form::kLogarithm;
    if (hyper == kSecondDecay || (hyper == kFirstDecay && type.settings.rule == Rule::kAdam))
      form = Form::kSquashed;
    // Beyond these a decay rate rounds to 0 or 1, or epsilon leaves float32's range.
    if (form != Form::kPlain) range = {-15, 15};
    if (const auto bounds = type.bounds.find(type.hyper_names[hyper]);
        bounds != type.bounds.end()) {
      range = {std::max(range[0], raw_of(bounds->second[0])),
               std::min(range[1], raw_of(bounds->second[1]))};
    }
    if (!learned) return;
    raw = host_scalar(raw_of(start));
    saved_start = host_scalar(start);
  }

  double raw_of(double plain) const {
    if (form == Form::kSquashed) return std::atanh((2 * std::clamp(plain, 0.0, 1.0)) - 1);
    return form == Form::kLogarithm ? std::log10(std::max(plain, 0.0)) : plain;
  }
  double value() const {
    if (!learned) return start;
    if (form == Form::kSquashed) return (std::tanh(value_in(raw)) + 1) / 2;
    return form == Form::kLogarithm ? std::pow(10, value_in(raw)) : value_in(raw);
  }
  double value_by_raw() const {
    if (form == Form::kSquashed) return 2 * value() * (1 - value());
    return form == Form::kLogarithm ? value() * std::numbers::ln10 : 1;
  }

  std::string name;
  double start;
  bool learned;
  Form form = Form::kPlain;
  std::array<double, 2> range = {-INFINITY, INFINITY};
  at::Tensor raw;
  at::Tensor saved_start;
};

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

class Level final : public Optimizer {
 public:
  Level(const OptimizerType& type, const NamedTensors& parameters)
      : settings_(type.settings), flat_(type, parameters) {
    for (const Hyper hyper : {kRate, kFirstDecay, kSecondDecay, kEpsilon}) {
      knobs_.emplace_back(type, hyper, type.hyper_names[hyper], settings_.hyper[hyper]);
    }
    assign_groups(type, parameters);
    if (!type.tuned_by) return;
    NamedTensors raws;
    for (const Knob& knob : knobs_) {
      if (knob.learned) raws.push_back({knob.name, knob.raw});
    }
    tuner_ = type.tuned_by->build(raws);
    for (Member& member : members_) member.last_factor = host_scalar(NAN);
  }

  void step(const std::vector<at::Tensor>& gradients, double factor,
            const UpdateGate& gate) override {
    if (flat_.gates_on_device()) {
      flat_.update_gated(settings_of([&](size_t) { return factor; }), gradients, gate);
      return;
    }
    if (gate.skip.item<bool>()) return;
    const auto scale = gate.scale.item<double>();
    if (tuner_) tune(gradients, scale);
    for (size_t i = 0; i < members_.size(); ++i) {
      if (gradients[i].defined()) *flat_.counts()[i].data_ptr<float>() += 1;
      if (tuner_) value_in(members_[i].last_factor) = gradients[i].defined() ? factor : NAN;
    }
    flat_.update(settings_of([&](size_t) { return factor; }, scale), gradients);
  }

  NamedTensors state() const override {
    NamedTensors all = flat_.named();
    if (!tuner_) return all;
    for (const Member& member : members_)
      all.push_back({member.name + ".last_factor", member.last_factor});
    for (const Knob& knob : knobs_) {
      if (!knob.learned) continue;
      all.push_back({"tower/" + knob.name, knob.raw});
      all.push_back({"tower/" + knob.name + ".start", knob.saved_start});
    }
    for (const auto& [name, tensor] : tuner_->state()) all.push_back({"tower/" + name, tensor});
    return all;
  }

  void finish_loading() override {
    for (const Knob& knob : knobs_) {
      if (knob.learned && std::exchange(value_in(knob.saved_start), knob.start) != knob.start)
        value_in(knob.raw) = knob.raw_of(knob.start);
    }
    if (tuner_) tuner_->finish_loading();
  }

  double rate() const override { return knobs_[kRate].value(); }

  std::map<std::string, double> learned() const override {
    std::map<std::string, double> values;
    size_t height = 0;
    for (const Level* level = this; level->tuner_;
         level = static_cast<const Level*>(level->tuner_.get())) {
      for (const Knob& knob : level->knobs_) {
        if (knob.learned) values[fmt::format("tower/{}/{}", height, knob.name)] = knob.value();
      }
      ++height;
    }
    return values;
  }

 private:
  struct Member {
    std::string name;
    size_t rate_knob = kRate;
    double l2 = 0;
    double decay = 0;
    /// The schedule's factor in the last update; NaN if that left this parameter alone.
    at::Tensor last_factor;
  };

  void assign_groups(const OptimizerType& type, const NamedTensors& parameters) {
    require_matches("no_decay", type.no_decay, parameters);
    std::vector<size_t> rate_knobs;
    for (const ParameterGroup& group : type.groups) {
      require_matches("groups or rates", group.match, parameters);
      rate_knobs.push_back(group.lr ? knobs_.size() : size_t{kRate});
      if (group.lr) knobs_.emplace_back(type, kRate, "lr:" + group.name, *group.lr);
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

  template <class Factor>
  std::vector<RuleSettings> settings_of(const Factor& factor_of, double gradient_scale = 1) const {
    RuleSettings common = settings_;
    common.gradient_scale = gradient_scale;
    for (size_t hyper = 0; hyper < kHyperCount; ++hyper)
      common.hyper[hyper] = knobs_[hyper].value();
    std::vector<RuleSettings> all(members_.size(), common);
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].hyper[kRate] = knobs_[members_[i].rate_knob].value() * factor_of(i);
      all[i].l2 = members_[i].l2;
      all[i].decay = members_[i].decay;
      if (!flat_.gates_on_device()) all[i].count = *flat_.counts()[i].data_ptr<float>();
    }
    return all;
  }

  // The hyperparameters still have the values that the last update used.
  void tune(std::vector<at::Tensor> gradients, double scale) {
    const auto last_factor = [&](size_t i) { return value_in(members_[i].last_factor); };
    for (size_t i = 0; i < members_.size(); ++i) {
      if (std::isnan(last_factor(i))) gradients[i].reset();
    }
    const std::vector<Slopes<double>> products =
        flat_.slope_products(settings_of(last_factor), gradients);
    std::vector<double> totals(knobs_.size());
    for (size_t i = 0; i < members_.size(); ++i) {
      if (!gradients[i].defined()) continue;
      totals[members_[i].rate_knob] += products[i][kRate] * last_factor(i);
      for (const Hyper hyper : {kFirstDecay, kSecondDecay, kEpsilon})
        totals[hyper] += products[i][hyper];
    }
    std::vector<at::Tensor> hypergradients;
    for (size_t k = 0; k < knobs_.size(); ++k) {
      if (knobs_[k].learned)
        hypergradients.push_back(host_scalar(totals[k] * scale * knobs_[k].value_by_raw()));
    }
    const bool overflowed = !std::ranges::all_of(
        hypergradients, [](const at::Tensor& g) { return std::isfinite(value_in(g)); });
    if (!overflowed) tuner_->step(hypergradients, 1, open_gate_);
    for (const Knob& knob : knobs_) {
      if (knob.learned)
        value_in(knob.raw) = std::min(std::max(value_in(knob.raw), knob.range[0]), knob.range[1]);
    }
  }

  RuleSettings settings_;
  FlatState flat_;
  std::vector<Knob> knobs_;  // One a `Hyper`, then the groups' rates.
  std::vector<Member> members_;
  std::unique_ptr<Optimizer> tuner_;
  UpdateGate open_gate_ = gate_update({}, {}, at::kCPU);
};

}  // namespace

std::unique_ptr<Optimizer> OptimizerType::build(const NamedTensors& parameters) const {
  return std::make_unique<Level>(*this, parameters);
}

}  // namespace lockstep
