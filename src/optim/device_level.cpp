#include <ATen/ATen.h>

#include "optim/device_passes.h"
#include "optim/level.h"

namespace lockstep {
namespace {

class DeviceLevel final : public Level {
 public:
  DeviceLevel(const OptimizerType& type, const NamedTensors& parameters,
              const OptimizerShard& share)
      : Level(type, parameters, share, device_level),
        passes_(flat_, type.run_elements),
        counts_(flat_.counts().unbind()),
        l2_(by_member(&Member::l2)),
        decay_(by_member(&Member::decay)),
        rate_knobs_(by_member(&Member::rate_knob).to(at::kLong)) {}

  void step(const std::vector<at::Tensor>& gradients, double factor,
            const GradientCheck& check) override {
    const at::Tensor active = given(gradients) & check.skip.logical_not();
    if (tuner_) {
      tune(gradients, check);
      const at::Tensor factors = at::full_like(last_factors_, NAN).masked_fill_(active, factor);
      last_factors_.copy_(at::where(check.skip, last_factors_, factors));
    }
    flat_.counts().add_(active);
    if (has_fused_kernel()) {
      fused_update(gradients, factor, check);
    } else {
      passes_.update(settings_of(factor, check.scale), gradients, active);
    }
  }

 private:
  template <class T>
  at::Tensor by_member(T Member::* field) const {
    std::vector<double> values;
    for (const Member& member : members_) values.push_back(static_cast<double>(member.*field));
    return at::tensor(values, at::kDouble).to(flat_.counts().device());
  }

  // Which gradients are defined. That seldom changes, so it is seldom sent.
  const at::Tensor& given(const std::vector<at::Tensor>& gradients) {
    std::vector<uint8_t> now;
    for (const at::Tensor& gradient : gradients) now.push_back(gradient.defined() ? 1 : 0);
    if (!given_.defined() || now != given_on_host_) {
      given_on_host_ = std::move(now);
      given_ = at::tensor(given_on_host_).to(l2_.device(), at::kBool, /*non_blocking=*/true);
    }
    return given_;
  }

  at::Tensor value_of(const Knob& knob) const {
    return knob.learned ? knob.value_of(knob.raw) : l2_.new_full({}, knob.start);
  }

  // `factor` is a number, or a tensor with one for each member.
  DeviceSettings settings_of(const auto& factor, const at::Tensor& gradient_scale) const {
    std::vector<at::Tensor> values;
    for (const Knob& knob : knobs_) values.push_back(value_of(knob));
    return {settings_.rule,
            {at::stack(values).index_select(0, rate_knobs_) * factor,
             values[kFirstDecay].expand_as(l2_), values[kSecondDecay].expand_as(l2_),
             values[kEpsilon].expand_as(l2_)},
            gradient_scale.expand_as(l2_),
            l2_,
            decay_,
            settings_.dampening,
            settings_.nesterov,
            flat_.counts().to(at::kDouble)};
  }

  // The hyperparameters still have the values that the last update used.
  void tune(const std::vector<at::Tensor>& gradients, const GradientCheck& check) {
    const at::Tensor one = at::ones_like(check.scale);
    at::Tensor products = passes_.slope_products(settings_of(last_factors_, one), gradients);
    if (sum_) sum_(products);
    products.select(1, kRate).mul_(last_factors_);
    products.masked_fill_((given_.logical_not() | last_factors_.isnan()).unsqueeze(1), 0);
    std::vector<at::Tensor> hypergradients;
    for (int64_t k = 0; k < std::ssize(knobs_); ++k) {
      if (!knobs_[k].learned) continue;
      const bool is_rate = k == kRate || k >= kHyperCount;
      const at::Tensor terms =
          is_rate ? products.select(1, kRate).where(rate_knobs_ == k, 0) : products.select(1, k);
      hypergradients.push_back(knobs_[k].by_raw(terms.sum() * check.scale, value_of(knobs_[k])));
    }
    const at::Tensor overflowed = at::stack(hypergradients).isfinite().all().logical_not();
    tuner_->step(hypergradients, 1, {.scale = one, .skip = check.skip | overflowed});
    for (const Knob& knob : knobs_) {
      if (knob.learned) knob.raw.clamp_(knob.range[0], knob.range[1]);
    }
  }

  // The fused SGD would have to be told on the host which update is the first, if it is dampened.
  bool has_fused_kernel() const {
    const bool plain_sgd = settings_.rule == Rule::kSgd && settings_.dampening == 0;
    return !tuner_ && (settings_.rule == Rule::kAdam || plain_sgd);
  }

  // LibTorch's kernels read the gate where it is, and the counts as they are after the update.
  void fused_update(const std::vector<at::Tensor>& gradients, double factor,
                    const GradientCheck& check) {
    std::map<std::tuple<size_t, double, double>, std::vector<size_t>> alike;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined() && gradients[i].numel() > 0)
        alike[{members_[i].rate_knob, members_[i].l2, members_[i].decay}].push_back(i);
    }
    const at::Tensor skip = check.skip.to(at::kFloat);
    const at::Tensor divisor = check.scale.reciprocal().to(at::kFloat);
    const auto& arrays = flat_.arrays();
    for (const auto& entry : alike) {
      const auto chosen = [&](const std::vector<at::Tensor>& all) {
        std::vector<at::Tensor> some;
        for (const size_t i : entry.second) some.push_back(all[i]);
        return some;
      };
      const Member& member = members_[entry.second[0]];
      const double rate = knobs_[member.rate_knob].start * factor;
      if (settings_.rule == Rule::kSgd) {
        const double momentum = settings_.hyper[kFirstDecay];
        at::_fused_sgd_(chosen(arrays.weight), chosen(gradients),
                        momentum != 0 ? chosen(arrays.first) : std::vector<at::Tensor>(), member.l2,
                        momentum, rate, /*dampening=*/0, settings_.nesterov, /*maximize=*/false,
                        /*is_first_step=*/false, divisor, skip);
        continue;
      }
      const auto run = [&](const auto&... arguments) {
        member.decay > 0 ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
      };
      run(chosen(arrays.weight), chosen(gradients), chosen(arrays.first), chosen(arrays.second),
          at::TensorList(), chosen(counts_), rate, settings_.hyper[kFirstDecay],
          settings_.hyper[kSecondDecay], member.l2 + member.decay, settings_.hyper[kEpsilon],
          /*amsgrad=*/false, /*maximize=*/false, divisor, skip);
    }
  }

  DevicePasses passes_;
  std::vector<at::Tensor> counts_;
  at::Tensor l2_;  // These three have an entry for each member.
  at::Tensor decay_;
  at::Tensor rate_knobs_;
  std::vector<uint8_t> given_on_host_;
  at::Tensor given_;
};

}  // namespace

std::unique_ptr<Level> device_level(const OptimizerType& type, const NamedTensors& parameters,
                                    const OptimizerShard& share) {
  return std::make_unique<DeviceLevel>(type, parameters, share);
}

}  // namespace lockstep
